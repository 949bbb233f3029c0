"""Train an unmodified PyTorch model on any parallel layout, to the same weights as one process."""
