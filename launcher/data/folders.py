"""What a folder holds: its data files, and all else with the reason why it is not read."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from launcher.data.findings import listed
from launcher.data.formats import format_of
from launcher.tables import plural

_ABOUT_THE_FOLDER = {"readme", "license", "licence"}
_ABOUT_THE_ROWS = {"changelog", "changes", "contributing", "citation", "notice", "authors"}
_OF_DATASETS = re.compile(r"dataset_(info|infos|dict)\.json|cache-.*\.arrow")
_OF_MEGATRON = re.compile(r".*([-_](document|doc|sample|shuffle|dataset)_(index|idx)\.npy|Dataset.*-description\.txt)")


class Unread:
    """Paths by the reason why they are not read."""

    def __init__(self, folder: Path, attached: Collection[str] = ()) -> None:
        self._folder, self._attached = folder, attached
        self._paths: dict[str, list[Path]] = defaultdict(list)

    def add(self, reason: str, *paths: Path) -> None:
        self._paths[reason].extend(path for path in paths if str(path.absolute()) not in self._attached)

    def keep(self, wanted: list[Path], files: list[Path], reason: str) -> list[Path]:
        """`wanted`, with the rest of `files` added under `reason`."""
        self.add(reason, *set(files).difference(wanted))
        return wanted

    def lines(self) -> list[str]:
        lines = []
        for reason, paths in self._paths.items():
            if not paths:
                continue
            names = [os.path.relpath(path, self._folder) for path in sorted(paths)]
            folders = sum(map(os.path.isdir, paths))
            counts = [(len(paths) - folders, "file"), (folders, "folder")]
            what = " and ".join(plural(count, noun) for count, noun in counts if count)
            lines.append(f"{what} not read ({reason}): {listed(names)}")
        return lines


def data_files(folder: Path, unread: Unread) -> list[Path]:
    """At any depth, in order of name."""
    files = files_under(folder, unread)
    files = unread.keep([file for file in files if format_of(file)], files, "of no known format; a glob reads any")
    has_rows = any(format_of(file) != "text" for file in files)
    has_megatron = any(format_of(file) == "megatron" for file in files)
    data = [file for file in files if not _describes_data(file, has_rows, has_megatron)]
    return unread.keep(data, files, "about the data; a glob reads those too")


def files_under(folder: Path, unread: Unread) -> list[Path]:
    def closed(error: OSError) -> None:
        unread.add("permission denied", Path(error.filename))

    files = []
    for parent, subfolders, names in os.walk(folder, onerror=closed):
        for name in [*subfolders, *names]:
            path = Path(parent, name)
            if name.startswith((".", "__")):
                unread.add("hidden", path)
            elif path.is_file():
                files.append(path)
            elif not path.is_dir():
                unread.add("a broken link, a pipe or a device", path)
            elif path.is_symlink():
                unread.add("a link to a folder; a glob follows it", path)
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__"))]
    return sorted(files)


def _describes_data(file: Path, has_rows: bool, has_megatron: bool) -> bool:
    stem = file.stem.lower()
    if format_of(file) == "text" and (stem in _ABOUT_THE_FOLDER or (has_rows and stem in _ABOUT_THE_ROWS)):
        return True
    if file.name == "state.json":
        return file.with_name("dataset_info.json").exists()
    return bool(_OF_DATASETS.fullmatch(file.name) or (has_megatron and _OF_MEGATRON.fullmatch(file.name)))
