"""Random numbers that depend on where an element lies in the unsplit tensor, and on no generator."""
