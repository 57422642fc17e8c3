# No replay passes, even for a method that has some of its own.
name: none
label: No replay
