# TRACE (Wang et al. 2023), with 500 training rows a task. recipe=trace has the rest of its protocol.
name: trace
source: trace
orders:
  - [C-STANCE, FOMC, MeetingBank, Py150, ScienceQA, NumGLUE-cm, NumGLUE-ds, 20Minuten]
  - [NumGLUE-cm, NumGLUE-ds, FOMC, 20Minuten, C-STANCE, Py150, MeetingBank, ScienceQA]
epochs:
  C-STANCE: 5
  FOMC: 3
  MeetingBank: 7
  Py150: 5
  ScienceQA: 3
  NumGLUE-cm: 5
  NumGLUE-ds: 5
  20Minuten: 7
