"""Memory, traffic and speed of a layout without running it, and the search for the best one."""
