# @package _global_
order: 1
