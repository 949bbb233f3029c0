name: reward
