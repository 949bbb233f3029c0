"""Hydra config groups, installed as `launcher.conf`."""

# The groups in the defaults list of config.yaml.
GROUPS = ("model", "data", "objective", "optim", "lr_schedule", "engine", "cluster", "hardware")
