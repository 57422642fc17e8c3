"""The backbone and its adapter. Start at `build`. `files`, `tiny` and `layer` import no torch, so planning is quick."""
