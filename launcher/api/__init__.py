"""Your own training loop: what `launch script=FILE` gives the file. Import its names from `launcher`."""
