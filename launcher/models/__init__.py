"""Build a model on the meta device, describe its parts, fill its weights."""
