"""Causal attention inside documents and windows, with no mask of the whole row."""
