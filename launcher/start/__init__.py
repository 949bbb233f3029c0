"""From a request to a checked `Launch`, and the program that each of its ranks runs."""
