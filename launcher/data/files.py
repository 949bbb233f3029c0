"""From the path that a user typed to files."""

import difflib
import glob
import os
import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from launcher.config.schema.data import SourceConfig
from launcher.data import splits
from launcher.data.findings import listed
from launcher.data.folders import Unread, data_files
from launcher.data.formats import FORMATS, format_of
from launcher.errors import Problem, RequestError
from launcher.tables import plural

_LFS_POINTER = re.compile(rb"version https://(git-lfs\.github\.com|hawser\.github\.com)/spec/")
_MOST_POINTER_BYTES = 1024


class FoundFiles(NamedTuple):
    files: list[Path]
    notes: list[str]
    """What was left out, and what looks wrong among the rest."""


def find_files(source: SourceConfig, key: str, attached: Collection[str] = ()) -> FoundFiles:
    """The files that a file name, a folder, a glob or a Megatron prefix names, in a fixed order.

    `attached` are the absolute paths that their rows name, which are not left out.
    """
    path = Path(os.path.expanduser(source.path or ""))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    is_training = key != "data.validation_path"
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
    named = [file for file in (path, Path(f"{path}.idx")) if os.path.isfile(file)]  # noqa: PTH113
    if is_folder:
        root = path
    elif named:
        root = path.parent
    else:
        root = _folder_of_glob(path)
    unread = Unread(root, attached)
    selection = splits.Selection(root, key, unread)
    if is_folder:
        files = selection.choose(_of_folder(path, key, unread), source.subset, source.split, needs_subset=is_training)
    else:
        files = named[:1] or _of_glob(path, unread)
    for file in files:
        _check_readable(file, key)
    notes = [*unread.lines(), *selection.notes]
    if is_folder:
        notes += _about_mixed_files(files)
    if files and is_training:
        if not is_folder:
            notes += _about_unused_keys(source)
        if not (is_folder and splits.looks_held_out(source.split)):
            notes += _about_held_out_files(files, root)
    return FoundFiles(files, notes)


def not_found(typed: str, key: str, detail: str = "") -> RequestError:
    path = Path(typed)
    if os.path.exists(path):  # noqa: PTH110
        return RequestError(Problem(key, f"{typed} is a pipe or a device", "save the data to a file, and name that"))
    siblings = [Path(name).name for name in glob.glob(glob.escape(str(path.parent)) + "/*")]  # noqa: PTH207
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    fix = f"did you mean {path.with_name(nearest[0])}?" if nearest else "name a file, a folder, a glob or a hub dataset"
    return RequestError(Problem(key, f"no file matches {typed}{detail}", fix))


def _of_folder(folder: Path, key: str, unread: Unread) -> list[Path]:
    if files := data_files(folder, unread):
        return files
    cause = "; ".join([f"{folder} holds no data files", *unread.lines()])
    fix = f"files in a folder must end in {', '.join(FORMATS)}; name others with a glob such as '{folder}/*.py'"
    raise RequestError(Problem(key, cause, fix))


def _of_glob(pattern: Path, unread: Unread) -> list[Path]:
    matches = list(map(Path, sorted(glob.glob(str(pattern), recursive=True))))  # noqa: PTH207 (may be absolute)
    files = [match for match in matches if match.is_file()]
    entered = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    unread.add("matched, but no plain file; ** enters folders", *set(matches).difference(files, entered))
    return files


def _folder_of_glob(pattern: Path) -> Path:
    return Path(*takewhile(lambda part: part == glob.escape(part), pattern.parts[:-1]))


def _check_readable(file: Path, key: str) -> None:
    if not os.access(file, os.R_OK):
        raise RequestError(Problem(key, f"{file} cannot be read: permission denied", "check its permissions"))
    if file.stat().st_size <= _MOST_POINTER_BYTES and _LFS_POINTER.match(file.read_bytes()):
        cause = f"{file} is a Git LFS pointer, and the data itself was not downloaded"
        raise RequestError(Problem(key, cause, "run `git lfs pull` in its repository, or use `hf download`"))


def _about_mixed_files(files: list[Path]) -> Iterator[str]:
    texts = [file.name for file in files if format_of(file) == "text"]
    if 0 < len(texts) < len(files):
        yield f"{plural(len(texts), 'text file')} read beside the files of rows: {listed(texts)}"
    folders = splits.shard_folders(files)
    if len(folders) > 1:
        yield f"several subsets are read together: {listed(folders)}; data.subset=NAME chooses one"


def _about_unused_keys(source: SourceConfig) -> Iterator[str]:
    if source.subset is not None:
        yield "data.subset is not used, since it chooses within a folder or a hub dataset"
    if source.split != "train":
        yield "data.split is not used, since it chooses within a folder or a hub dataset"


def _about_held_out_files(files: list[Path], root: Path) -> Iterator[str]:
    names = [os.path.relpath(file, root) for file in files]
    if splits.is_held_out_split(root.name):
        names = [f"{root.name}/{name}" for name in names]
    if held_out := [name for name in names if splits.looks_held_out(name)]:
        yield f"{plural(len(held_out), 'file')} trained on though named as if held out: {listed(held_out)}"
