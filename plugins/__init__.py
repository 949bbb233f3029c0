"""The built-in strategies, installed as `launcher.plugins` and found through entry points."""
