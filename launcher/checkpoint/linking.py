"""Storing frozen weights once: a checkpoint takes a hard link to the file that the one before it has.

A hard link is as good as the file's first name. So each checkpoint stays whole when it is copied alone, and when the
others are removed.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from launcher.checkpoint.blobs import Blob, checksum
from launcher.checkpoint.folders import published, sync
from launcher.checkpoint.manifest import ShardFile
from launcher.errors import RequestError


def link_if_same(folder: Path, file: ShardFile, path: Path, raw: Callable[[str], np.ndarray]) -> bytes | None:
    """Link `path` to the newest checkpoint's `file`, and return its header if it has the bytes that `raw` gives.

    It is read each time. A script may have loaded other weights, and damage must not pass on to a new checkpoint.
    After None, the caller removes `path` and writes it.
    """
    earlier = published(folder)
    if not earlier:
        return None
    checksums = {}
    try:
        path.hardlink_to((earlier[0] / file.name).resolve())
        if path.stat().st_size != file.layout.nbytes:
            return None
        for label, start in file.layout.starts.items():
            checksums[label] = checksum(raw(label).reshape(-1))
            Blob(path, start, file.chunks[label].nbytes, checksums[label]).verify()
        header = file.header(checksums)
        Blob(path, 0, len(header), checksum(header)).verify()
        sync(path)
    except (OSError, RequestError):  # Some file systems have no hard links, and another layout has other files.
        return None
    return header
