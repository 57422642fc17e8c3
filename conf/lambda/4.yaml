# @package _global_
lambda: 4
