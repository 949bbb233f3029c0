# @package _global_
objective:
  name: reward
model:
  task: sequence_classification
