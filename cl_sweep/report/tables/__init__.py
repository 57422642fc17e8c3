"""The general tables, each built from rows, blocks or comparisons. None of them names a method."""
