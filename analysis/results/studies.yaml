# The sets of tables behind docs/results.md.
table1:
  published: true
reproduce_olora:
lab_holdout:
  runs: [lab_holdout/*-seed7-*]
  baseline: uniform
  margin: 1.5
lab_holdout_noise:
  runs: [lab_holdout/*-baseline-*, lab_holdout/*-uniform-*]
  margin: 1.5
lab_timing:
  margin: 1.5
lab_even:
  runs: [lab_timing/*-as-baseline-*]
  baseline: uniform
  margin: 1.5
lab_robustness:
  margin: 1.5
lab_tuning:
  baseline: uniform
lab_baselines:
  baseline: uniform
  margin: 1.5
lab_confirmation:
  baseline: uniform
  margin: 1.5
forecast_timing:
  runs: ["forecast/*-order?-baseline-*", "forecast/*-uniform-*-seed[12]-*"]
  margin: 1.5
forecast:
  runs: [forecast/*-as-baseline-*]
  baseline: uniform
clock_check:
  runs: [clock_check/standard_cl-*]
clock_check_long:
  runs: [clock_check/long_seq-*, clock_check/superni-*]
newer_methods:
  baseline: No replay
newer_tuning:
