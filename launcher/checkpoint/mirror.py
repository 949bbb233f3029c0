"""`checkpoint.mirror`: checkpoints in an object store, through fsspec.

`URL/step_N/` is a copy of the local folder. Its manifest is written last and removed first, so a copy that has one is
whole. A whole copy is never written over: it is moved aside.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex

from launcher.checkpoint.blobs import DamageError, checksum, damaged
from launcher.checkpoint.folders import UNFINISHED, open_whole, publish, sync
from launcher.checkpoint.manifest import MANIFEST, Checkpoint, read_manifest
from launcher.checkpoint.stream import Stream

PINNED = ".mirroring"
"""In the checkpoints folder: hard links to the files that are being uploaded, so that pruning does not take them."""
_MARK = ".upload"
_TRANSFERS = 2

_log = logging.getLogger(__name__)


class Mirror:
    """Each kind of store raises errors of its own, which the methods let pass."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        self._store, root = fsspec.url_to_fs(url)
        self._root = root.rstrip("/")

    def probe(self) -> None:
        """Raise unless a file can be written."""
        name = f".probe-{token_hex(4)}"
        self.write(name, b"")
        with suppress(OSError):
            self._store.rm_file(self._at(name))

    def steps(self) -> Iterator[int]:
        """Those of the whole copies, newest first."""
        found = (re.fullmatch("step_([0-9]+)", name) for name in self._sizes(""))
        steps = sorted((int(match[1]) for match in found if match), reverse=True)
        return (step for step in steps if MANIFEST in self._sizes(f"step_{step}"))

    def read(self, name: str) -> bytes | None:
        try:
            return self._store.cat_file(self._at(name))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self._make_folder(name.rpartition("/")[0])
        self._store.pipe_file(self._at(name), content)

    def upload(self, path: Path) -> bool:
        """Copy a local checkpoint, and go on where an earlier try ended. False if it was there already."""
        manifest, there = (path / MANIFEST).read_bytes(), self.read(f"{path.name}/{MANIFEST}")
        if there == manifest:
            return False
        pinned = path.with_name(PINNED)
        try:
            checkpoint = _pin(open_whole(path), pinned)
            if there is not None:
                _log.warning("%s had another %s, which is now %s", self.url, path.name, self.set_aside(path.name))
            self._upload_files(checkpoint, path.name)
            self._store.put_file(str(checkpoint.path / MANIFEST), self._at(f"{path.name}/{MANIFEST}"))
        finally:
            shutil.rmtree(pinned, ignore_errors=True)
        with suppress(OSError):
            self._store.rm_file(self._at(f"{path.name}/{_MARK}"))
        return True

    def download(self, step: int, folder: Path) -> Checkpoint:
        """Into a run's checkpoints folder, where it appears once every checksum matches. Raises DamageError if not."""
        name, unfinished = f"step_{step}", folder / f"{UNFINISHED}{token_hex(4)}"

        def fetch(path: Path) -> None:
            try:
                self._store.get_file(self._at(f"{name}/{path.relative_to(unfinished)}"), str(path))
            except FileNotFoundError:
                raise damaged(path, "the file is missing") from None
            sync(path)

        unfinished.mkdir(parents=True)
        try:
            fetch(unfinished / MANIFEST)
            self._each(fetch, read_manifest(unfinished).file_sizes)
            checkpoint = open_whole(unfinished)
            Stream().verify(checkpoint.headers)
            for tensor in checkpoint.tensors.values():
                Stream().verify(part.blob for part in tensor.parts)
            publish(unfinished, step, None, set())
        except DamageError as error:
            here, there = str(unfinished), f"{self.url}/{name}"
            raise DamageError(*(replace(one, key=one.key.replace(here, there)) for one in error.problems)) from None
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        return read_manifest(folder / name)

    def set_aside(self, name: str) -> str:
        """Move a whole copy to a name that no run resumes from, and return that."""
        aside = f"{name}.replaced-{checksum(self.read(f'{name}/{MANIFEST}') or b'')[:8]}"
        files = sorted(self._sizes(name).keys() - {MANIFEST})

        def copy(file: str) -> None:
            self._store.cp_file(self._at(f"{name}/{file}"), self._at(f"{aside}/{file}"))

        self._make_folder(aside)
        self._each(copy, files)
        copy(MANIFEST)
        for file in (MANIFEST, *files):
            self._store.rm_file(self._at(f"{name}/{file}"))
        return aside

    def _upload_files(self, checkpoint: Checkpoint, name: str) -> None:
        there = self._sizes(name)
        # Another attempt at this step may have left files of the same names and lengths. The mark tells them apart.
        if self.read(f"{name}/{_MARK}") != checkpoint.seal.encode():
            for file in there:
                self._store.rm_file(self._at(f"{name}/{file}"))
            self.write(f"{name}/{_MARK}", checkpoint.seal.encode())
            there = {}
        left = [path for path, size in checkpoint.file_sizes.items() if there.get(path.name) != size]
        self._each(lambda path: self._store.put_file(str(path), self._at(f"{name}/{path.name}")), left)
        there = self._sizes(name)
        if short := [path.name for path, size in checkpoint.file_sizes.items() if there.get(path.name) != size]:
            raise OSError(f"the store took {short[0]}, and does not list it at its length")

    def _sizes(self, folder: str) -> dict[str, int]:
        self._store.invalidate_cache()
        try:
            entries = self._store.ls(self._at(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}

    def _make_folder(self, name: str) -> None:
        # The clients of object stores are the asynchronous ones. They need no folders, and would make a bucket.
        if not self._store.async_impl:
            self._store.makedirs(self._at(name), exist_ok=True)

    def _each(self, work: Callable[..., object], items: Iterable[object]) -> None:
        with ThreadPoolExecutor(_TRANSFERS if self._store.async_impl else 1) as pool:
            list(pool.map(work, items))

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root


def _pin(checkpoint: Checkpoint, pinned: Path) -> Checkpoint:
    shutil.rmtree(pinned, ignore_errors=True)
    try:
        pinned.mkdir()
        for path in (checkpoint.path / MANIFEST, *checkpoint.file_sizes):
            os.link(path, pinned / path.name)
    except OSError:  # Some file systems have no hard links.
        return checkpoint
    return read_manifest(pinned)
