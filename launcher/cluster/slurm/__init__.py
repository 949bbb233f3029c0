"""Slurm: the batch script, the queue, and the allocation that a process finds itself in."""
