name: none
label: No replay
