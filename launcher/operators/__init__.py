"""What lets our own operators run inside compiled and recomputed layers."""
