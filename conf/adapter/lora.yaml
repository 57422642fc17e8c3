# @package _global_
adapter: lora
