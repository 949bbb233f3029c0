"""A request on its way to a finished run: checks, the run folder, each way of starting ranks, and sweeps."""
