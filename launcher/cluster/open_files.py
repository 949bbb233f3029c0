"""The limit on open files. The store keeps a socket for each rank, and a rank one for each peer of each group."""

import resource
from contextlib import suppress

# Some systems allow a billion, and programs that close every possible descriptor then take minutes to start.
_MOST_FILES = 2**20


def most_open_files() -> int:
    """What the limit can be raised to without privileges."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)


def allow_open_files() -> None:
    """Raise the limit, often 1,024, for this process and those that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < most_open_files():
        with suppress(OSError, ValueError):  # macOS allows fewer than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_open_files(), hard))
