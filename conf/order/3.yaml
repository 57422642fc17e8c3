# @package _global_
order: 3
