"""The classes that a config names by `_target_`: building them, checking them, and naming their code."""
