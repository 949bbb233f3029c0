"""Rows that go through the model's own processor: files -> checked records in a cache -> the model's arguments."""
