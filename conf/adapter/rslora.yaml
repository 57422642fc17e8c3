# @package _global_
# rsLoRA (Kalajdzievski, arXiv 2312.03732): the scale is alpha / √r.
adapter: rslora
