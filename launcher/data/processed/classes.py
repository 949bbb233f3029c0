"""A classifier's classes: which the rows have, and the number of each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from launcher.data.columns import is_empty
from launcher.data.findings import listed
from launcher.data.rows import Row, shown
from launcher.data.tables import ClassNumber
from launcher.errors import Problem, RequestError

NAME_CLASSES = "'model.config.id2label={0:A,1:B}' names the classes"
_MOST_CLASSES = 100_000
_LARGEST_SCORE = 3e38
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


class ClassName(str):
    """A label that is a name even if it spells a number, as a folder's does."""


def class_names(values: Mapping[str, Any]) -> list[str]:
    """From the values of a model's config."""
    count, given = values.get("num_labels"), values.get("id2label")
    if not given or count not in (None, len(given)):
        return [f"LABEL_{number}" for number in range(count or 2)]
    names = {str(number): str(name) for number, name in given.items()} if isinstance(given, Mapping) else {}
    if set(names) != set(map(str, range(len(given)))):
        raise RequestError(Problem("model.config.id2label", "its keys are not the numbers from 0 up", NAME_CLASSES))
    return [names[str(number)] for number in range(len(names))]


def are_unnamed(names: Sequence[str]) -> bool:
    """Whether they are what transformers calls the classes by default."""
    return list(names) == class_names({"num_labels": len(names)})


def label_of(value: Any, row: Row) -> str | int:
    """A class's name or its number. A table's cell holds a number as text."""
    if isinstance(value, ClassName):
        return normalize("NFC", value)
    if isinstance(value, ClassNumber) and 0 <= value < len(value.names):
        return value.names[value]
    if isinstance(value, bool):
        return str(value).lower()
    if is_empty(value):
        raise row.error("its label is empty", "give the row a label, or remove it")
    if isinstance(value, str):
        text = normalize("NFC", value.strip())
        if not _NUMBER.fullmatch(text):
            return text.lower() if text.lower() in ("true", "false") else text
        value = float(text)
    if not isinstance(value, int | float):
        raise row.error(f"its label is {shown(value)}, not one class", "give each row one name, or one number")
    if not abs(value) < _MOST_CLASSES or value != int(value):
        fix = "give each row the name or the number of its class, or learn a score with model.config.num_labels=1"
        raise row.error(f"its label is {shown(value)}, which is no class", fix)
    return int(value)


def labels_in(values: Iterable[tuple[Row, Any]]) -> dict[str, Any]:
    """As JSON: the distinct labels, all the names that their column declares, and the first number and first name."""
    seen: set[str | int] = set()
    firsts: dict[bool, str] = {}
    declared: list[str] = []
    for row, value in values:
        seen.add(label := label_of(value, row))
        if isinstance(label, str) not in firsts:
            firsts[isinstance(label, str)] = f"{label!r} ({row.where})"
        declared = value.names if isinstance(value, ClassNumber) else declared
        if len(seen) > _MOST_CLASSES:
            raise row.error(f"there are more than {_MOST_CLASSES:,} labels", "name another with data.columns.label")
    return {"seen": sorted(seen, key=_in_natural_order), "declared": list(declared), "firsts": list(firsts.values())}


def choose_classes(found: Sequence[dict[str, Any]], own: Sequence[str], least: int) -> list[str]:
    """From `labels_in` of each source. `own` are those of the model's head, which is kept if it can be."""
    seen = sorted({label for each in found for label in each["seen"]}, key=_in_natural_order)
    declared = list(dict.fromkeys(name for each in found for name in each["declared"]))
    if own and None not in map(Classes(own).find, seen):
        return list(own)
    if declared:
        return list(dict.fromkeys([*declared, *(label for label in seen if isinstance(label, str))]))
    if mixed := next((each["firsts"] for each in found if len(each["firsts"]) > 1), None):
        cause = f"the labels are numbers and names, such as {mixed[0]} and {mixed[1]}"
        raise RequestError(Problem("data", cause, f"correct or remove such rows; if both are meant, {NAME_CLASSES}"))
    numbers = [label for label in seen if isinstance(label, int) and label >= 0]
    if numbers and len(numbers) == len(seen):
        return [str(number) for number in range(max(max(numbers) + 1, least))]
    return list(dict.fromkeys(map(str, seen)))


class Classes:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._numbers = {normalize("NFC", name): number for number, name in enumerate(names)}
        folded = Counter(name.casefold() for name in self._numbers)
        self._folded = {name.casefold(): at for name, at in self._numbers.items() if folded[name.casefold()] == 1}
        self._are_numbered = not any(_NUMBER.fullmatch(name) for name in names)
        self._used: set[int] = set()

    def find(self, label: str | int) -> int | None:
        """A name goes first, so that among the classes 1 to 5, the label 1 is the first."""
        if (number := self._numbers.get(str(label), self._folded.get(str(label).casefold()))) is not None:
            return number
        return label if isinstance(label, int) and self._are_numbered and 0 <= label < len(self._names) else None

    def number(self, value: Any, row: Row) -> int | float:
        """A model with one output learns a score."""
        if len(self._names) == 1:
            self._used.add(0)
            return _score(value, row)
        label = label_of(value, row)
        if (number := self.find(label)) is None:
            cause = (
                f"its label {label!r} is not among the model's {len(self._names):,} classes: {listed(self._names, 10)}"
            )
            raise row.error(cause, f"correct it; {NAME_CLASSES}")
        self._used.add(number)
        return number

    def notes(self) -> Iterator[str]:
        """After the last row."""
        if unused := [name for number, name in enumerate(self._names) if number not in self._used]:
            count = f"{len(unused):,} of the model's {len(self._names):,} classes"
            yield f"{count} have no row: {listed(unused)}; {NAME_CLASSES}"
        plain = {self._names[number]: _plainly(self._names[number]) for number in sorted(self._used)}
        counts = Counter(plain.values())
        if alike := [name for name, spelling in plain.items() if counts[spelling] > 1]:
            yield f"classes that are spelt almost alike are kept apart: {listed(alike)}"


def _plainly(name: str) -> str:
    return normalize("NFKC", name).casefold().strip(" .,;!'\"*")


def _score(value: Any, row: Row) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(score := float(value)) < _LARGEST_SCORE:
            return score
    raise row.error(f"its label is {shown(value)}, and a model with one output learns a number", NAME_CLASSES)


def _in_natural_order(label: str | int) -> tuple[list[Any], str]:
    if isinstance(label, int):
        return ["", label, ""], ""
    pieces = re.split(r"(\d{1,18})", label)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], label
