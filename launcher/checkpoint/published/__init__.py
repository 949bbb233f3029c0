"""A model as it is published: a folder that `from_pretrained` loads, read box by box."""
