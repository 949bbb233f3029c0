"""`launch doctor` and `launch bench`."""
