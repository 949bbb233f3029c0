"""The run folder: its files, its status, and the progress that a user sees."""
