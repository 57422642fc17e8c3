"""The backbone and its adapter. `files` and `tiny` import no torch, so that planning stays quick."""
