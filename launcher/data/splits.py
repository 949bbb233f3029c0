"""Which of a folder's files belong to a subset and a split."""

import re
from pathlib import Path

from launcher.data.cards import declared_subsets
from launcher.data.findings import listed
from launcher.data.folders import Unread
from launcher.errors import Problem, RequestError

DEFAULT_SPLITS = ("train", "validation")
_KINDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_HELD_OUT = {"heldout", "holdout", "testset", "devset", "valset", "evalset", "validset", "validationset", "devtest"}
_HELD_OUT |= {"testdata", "devdata", "valdata", "evaldata", "validationdata", "evals"}
_HELD_OUT |= {word for word, kind in _KINDS.items() if kind != "train"}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_WORD = re.compile("[a-z]+")


def looks_held_out(name: str) -> bool:
    words = _WORD.findall(re.sub(r"(held|hold)[-_ ]out", r"\1out", name.lower()))
    return not _HELD_OUT.isdisjoint(words)


def kind_of_split(name: str) -> str | None:
    """`train`, `validation` or `test`, if the name is a usual one for that."""
    return _KINDS.get(name.lower())


def has_split_word(name: str) -> bool:
    """Such as `train2017`, `test_images` and `TrainSet`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z]|set$|data$)", " ", name)
    return _kind_by_words(words) is not None or looks_held_out(name)


def is_held_out_split(name: str) -> bool:
    return name.lower() in _HELD_OUT


class Selection:
    """`key` is the config key of the folder, for messages."""

    def __init__(self, folder: Path, key: str, unread: Unread) -> None:
        self._folder, self._key, self._unread = folder, key, unread
        self._split_key = "data.validation_split" if key == "data.validation_path" else "data.split"
        self.notes: list[str] = []

    def choose(self, files: list[Path], subset: str | None, split: str, needs_subset: bool) -> list[Path]:
        if subsets := declared_subsets(self._folder, files):
            defaults = [name for name, each in subsets.items() if each.is_default or len(subsets) == 1]
            if subset is None or (subset not in subsets and not needs_subset):
                subset = defaults[0] if defaults else None
            if subset not in subsets:
                raise self._no_subset(subset, list(subsets))
            splits = subsets[subset].splits
            own = sorted({file for each in splits.values() for file in each})
            files = self._unread.keep(own, files, f"not of the subset '{subset}' that README.md declares")
            if None not in splits:
                return self._of_declared_split(splits, files, split)
        elif subset is not None:
            if inside := [file for file in files if subset in self._parts(file)[:-1]]:
                files = self._unread.keep(inside, files, f"not of data.subset={subset}")
            elif needs_subset:
                raise self._no_subset(subset, sorted({part for file in files for part in self._parts(file)[:-1]}))
        return self._unread.keep(self._of_split(files, split), files, f"not of the split '{split}'")

    def _of_declared_split(self, splits: dict[str | None, list[Path]], files: list[Path], split: str) -> list[Path]:
        present = [str(name) for name in splits if splits[name]]
        alike = [name for name in present if name == split]
        alike = alike or [name for name in present if _kind_by_words(name) == _KINDS.get(split, split)]
        if not alike and len(present) == 1 and split in DEFAULT_SPLITS:
            alike = present
        if len(alike) != 1:
            raise self._no_split(split, present)
        return self._unread.keep(splits[alike[0]], files, f"not of the split '{alike[0]}'")

    def _of_split(self, files: list[Path], split: str) -> list[Path]:
        """A folder with train.jsonl and test.jsonl holds two splits, and nobody means to train on both."""
        wanted = _KINDS.get(split)
        kinds = {file: self._kind_of(file) for file in files}
        names = {file: self._split_name(file) for file in files}
        present = sorted({name for file in files if (name := names[file] or kinds[file])})
        named = [file for file in files if split in (names[file], *self._parts(file)[:-1], _stem(file))]
        if not present and not named:
            if split not in DEFAULT_SPLITS:
                self.notes.append(f"{self._split_key} is not used, since no file's name marks a split")
            return files
        if wanted is None:
            if not named:
                raise self._no_split(split, present)
            return named
        chosen = [file for file in files if kinds[file] == wanted]
        exact = {name for file in chosen if (name := names[file]) and _kind_by_words(name)}
        if split in exact:
            chosen = [file for file in chosen if names[file] not in exact - {split}]
        elif len(exact) > 1:
            raise self._no_split(split, present)
        only_training = set(kinds.values()) <= {"train", None}
        if only_training and wanted == "train" and chosen:
            return sorted([*chosen, *(file for file in files if kinds[file] is None and names[file] is None)])
        if chosen:
            return chosen
        if split in DEFAULT_SPLITS and (only_training or "train" not in kinds.values()):
            return files
        raise self._no_split(split, present)

    def _kind_of(self, file: Path) -> str | None:
        """A folder that is named after a split decides. In training_data_test.jsonl, it is the last word."""
        *folders, name = self._parts(file)
        exact = [_KINDS[folder.lower()] for folder in folders if folder.lower() in _KINDS]
        kinds = [*exact, *map(_kind_by_words, [name, *reversed(folders)])]
        return next(filter(None, kinds), None)

    def _split_name(self, file: Path) -> str | None:
        """The hub names a shard SPLIT-00000-of-00004, and `save_to_disk` names it SPLIT/data-00000-of-00004."""
        shard = _SHARD.match(file.name)
        if shard and shard[1] == "data":
            return file.parent.name if (file.parent.parent / "dataset_dict.json").exists() else None
        return shard[1] if shard else None

    def _parts(self, file: Path) -> tuple[str, ...]:
        return file.relative_to(self._folder).parts

    def _no_split(self, split: str, present: list[str]) -> RequestError:
        cause = f"{self._folder} has no files of the split '{split}'"
        fix = f"choose one of those with {self._split_key}, or name the files with a glob"
        return RequestError(Problem(self._key, f"{cause}, only of {listed(present, 20)}", fix))

    def _no_subset(self, subset: str | None, present: list[str]) -> RequestError:
        if not present:
            return RequestError(Problem("data.subset", f"{self._folder} has no subsets", "leave it out"))
        lack = "several subsets:" if subset is None else f"no subset '{subset}', only"
        fix = "choose one with data.subset=NAME, or name the files with a glob"
        return RequestError(Problem("data.subset", f"{self._folder} has {lack} {listed(present, 20)}", fix))


def shard_folders(files: list[Path]) -> list[str]:
    """The folders that each hold a whole set of the hub's shards."""
    return sorted({str(file.parent) for file in files if _SHARD.match(file.name) and "-00000-of-" in file.name})


def _kind_by_words(name: str) -> str | None:
    return next((_KINDS[word] for word in reversed(_WORD.findall(name.lower())) if word in _KINDS), None)


def _stem(file: Path) -> str:
    return file.name.partition(".")[0]
