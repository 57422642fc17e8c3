# Your own tasks; see docs/data.md. A null key takes its value from the stream's YAML file, or from the data.
source: files
path: null  # a folder of tasks, or a YAML file
name: null
orders: null  # how many (3), or lists of task names
# For every task; stream.tasks.NAME.KEY=... sets one task's.
instruction: null
metric: null
input: null
template: null
output: null
encoding: null
separator: null
quotes: null
choice_answer: null
tasks: {}
