# @package _global_
order: 2
