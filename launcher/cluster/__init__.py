"""Start and watch ranks."""
