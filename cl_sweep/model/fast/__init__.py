"""The fast path for Llama-like models. It gives the plain path's results, to rounding. Start at `engine`."""
