"""Sources -> the global batch of a step -> this rank's slice."""
