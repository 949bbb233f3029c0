"""Every private name of another library that we use, in one file a library.

Each file says on which versions its names were tried. Read them all again when a range in pyproject.toml grows.
"""
