# @package _global_
lambda: 2
