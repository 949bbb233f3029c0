"""How glibc serves the tensors of CPU ranks. A GPU has torch's caching allocator, and needs none of this."""

import os
from pathlib import Path

OWN_PAGES_BYTES = 2**22
"""A tensor this large has pages of its own, which go back to the system with it."""

_TUNABLES = {
    # Small freed chunks that wait in these caches keep the tensors around them from merging, and the heap grows.
    "tcache_count": 0,
    "mxfast": 0,
    # The next step needs the same memory again, and faulting it back in costs a fifth of a step.
    "trim_threshold": 2**40,
    "hugetlb": 1,
    "mmap_threshold": OWN_PAGES_BYTES,
}
_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))


def heap_variables() -> dict[str, str]:
    """glibc reads them as a process starts. None are set if the user has set any."""
    chosen = any(name == "GLIBC_TUNABLES" or name.startswith("MALLOC_") for name in os.environ)
    if chosen or any(driver.exists() for driver in _GPU_DRIVERS):
        return {}
    return {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{key}={value}" for key, value in _TUNABLES.items())}
