# @package _global_
# DoRA (Liu et al., arXiv 2402.09353): LoRA turns each row, and its length is trained apart.
adapter: dora
