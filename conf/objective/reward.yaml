# @package _global_
objective:
  name: reward
model:
  task: reward
