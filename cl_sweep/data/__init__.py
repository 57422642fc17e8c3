"""From sources to tasks to token ids."""
