# @package _global_
lambda: 1
