"""From what was typed, through Hydra, to the validated settings of each run."""
