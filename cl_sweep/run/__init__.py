"""Carrying out one planned run: its lock, log, checkpoints, progress and result."""
