"""Sweeps for studying when to replay in the continual learning of language models."""

__version__ = "0.1.0"
