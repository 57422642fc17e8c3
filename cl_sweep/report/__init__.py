"""From stored runs to tables, statistics and figures. Nothing here imports torch.

`reading` and `scores_csv` give one DataFrame with a row for each run, whose columns `runs` describes. `grouping` splits
it into runs that may share tables. `tables` and `figures` summarise each group, and `output` writes the files.
"""
