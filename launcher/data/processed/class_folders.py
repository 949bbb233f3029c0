"""A folder with a folder of images for each class, perhaps under one for each split."""

from pathlib import Path
from typing import NamedTuple

from launcher.config.schema.data import SourceConfig
from launcher.data.findings import listed
from launcher.data.folders import Unread, files_under
from launcher.data.formats import format_of
from launcher.data.processed.images import SUFFIXES
from launcher.data.splits import DEFAULT_SPLITS, has_split_word, is_held_out_split, kind_of_split
from launcher.errors import Problem, RequestError


class ClassFolders(NamedTuple):
    root: Path
    """The folder of the classes."""
    images: list[Path]
    notes: list[str]


def find_class_folders(source: SourceConfig, key: str) -> ClassFolders | None:
    """None if the path names files of rows."""
    root = top = Path(source.path or "").expanduser()
    if not source.path or not root.is_dir():
        return None
    unread, notes = Unread(top), []
    files = files_under(top, unread)
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images or any(file.stem == "metadata" and format_of(file) for file in files):
        return None
    places = [image.relative_to(top).parts for image in images]
    # A class may be named `test` too, but has no folders of its own.
    deep = sorted({parts[0] for parts in places if len(parts) > 2})
    is_training = key != "data.validation_path"
    if source.split in deep or any(map(kind_of_split, deep)):
        root = top / _split_among(deep, source, key)
    elif source.split not in DEFAULT_SPLITS:
        notes.append(f"data.{'split' if is_training else 'validation_split'} is not used, since no folder is a split")
    elif is_training and is_held_out_split(top.name):
        notes.append("this folder is trained on though named as if held out")
    files = unread.keep([file for file in files if root in file.parents], files, f"not of the split '{root.name}'")
    images = unread.keep([file for file in files if file.suffix.lower() in SUFFIXES], files, "not named as an image")
    images = unread.keep([image for image in images if image.parent != root], images, "in no class's folder")
    classes = {image.relative_to(root).parts[0] for image in images}
    if len(classes) < 2 and any(format_of(file) not in (None, "text") for file in files):
        return None
    if not images:
        cause = f"the images of {root} lie in no folder that names their class"
        raise RequestError(Problem(key, cause, "move them to CLASS/IMAGE, or list file_name and label in metadata.csv"))
    if root == top and len(classes) > 1 and all(map(has_split_word, classes)):
        cause = f"the folders of {source.path} are named as splits, and would be the classes: {listed(sorted(classes))}"
        fix = "move the images to train/CLASS/IMAGE and val/CLASS/IMAGE, or list file_name and label in metadata.csv"
        if deep:
            fix = f"set {key} to the folder of one split, which holds a folder for each class; or {fix}"
        raise RequestError(Problem(key, cause, fix))
    return ClassFolders(root, images, [*unread.lines(), *notes])


def _split_among(folders: list[str], source: SourceConfig, key: str) -> str:
    if source.split in folders:
        return source.split
    alike = [name for name in folders if kind_of_split(name) == (kind_of_split(source.split) or source.split)]
    if len(alike) != 1:
        split_key = "data.validation_split" if key == "data.validation_path" else "data.split"
        cause = f"{source.path} has no folder of the split '{source.split}', only {listed(folders, 20)}"
        raise RequestError(Problem(key, cause, f"choose one of those with {split_key}"))
    return alike[0]
