"""Many runs from one command: the points of a sweep, the trials of `launch tune`, and their table."""
