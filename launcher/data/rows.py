"""A row as its file has it, and the messages about a bad one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.errors import Problem, RequestError

MOST_ROW_CHARACTERS = 16 << 20
MOST_NESTING = 32
PAIR_FIX = (
    "give each row 'prompt', 'chosen' and 'rejected', or name yours with data.columns.chosen=NAME and "
    "data.columns.rejected=NAME; plain rows are for objective=lm"
)
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Row(NamedTuple):
    where: str
    """The file and the line."""
    value: Any
    """Its columns by name, or a bare value."""
    ends: bool = True
    """False for each stretch of a long text file but the last."""

    def error(self, cause: str, fix: str) -> RequestError:
        return RequestError(Problem(self.where, cause, fix))

    def find(self, *names: str) -> Any:
        """The first of these columns that the row has, or None."""
        column = match_column(self.value, names, self.where) if isinstance(self.value, Mapping) else None
        return None if column is None else self.value[column]

    def unquoted(self, value: Any, column: str) -> Any:
        """A table's cell holds a list as JSON text."""
        if not isinstance(value, str):
            return value
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise self.error(f"'{column}' is the text {shown(value)}, not a list", "write it as a JSON list") from None
        check_nesting(value, self.where)
        return value


def match_column(columns: Mapping[str, Any] | Sequence[str], names: Sequence[str], where: str) -> str | None:
    """The column with the first of `names`, spelt so or in another letter case."""
    for name in names:
        if name in columns:
            return name
        matches = [column for column in columns if folded(column) == folded(name)]
        if len(matches) > 1:
            raise RequestError(Problem(where, f"the columns {matches} could each be '{name}'", "rename all but one"))
        if matches:
            return matches[0]
    return None


def missing_column(where: str, name: str, columns: Sequence[str], fix: str = "") -> RequestError:
    chats = ["messages", "conversations", "prompt", "completion", "instruction"]
    kinds = {"text": "text", "input_ids": "tokens", **dict.fromkeys(chats, "chat")}
    suited = [kind for column, kind in kinds.items() if column in map(folded, columns) and kind != kinds.get(name)]
    if suited and (name in kinds or not fix):
        fix = f"this looks like data={suited[0]}"
    if name in ("chosen", "rejected"):
        fix = f"the objective needs preference pairs: {PAIR_FIX}"
    elif name in kinds and any("rejected" in folded(column) for column in columns):
        fix = "this looks like preference pairs, which objective=dpo and objective=reward train on"
    fix = fix or "add it, or choose another with data.column=NAME"
    return RequestError(Problem(where, f"no column '{name}' among {shown(list(columns), 200)}", fix))


def too_long(where: str) -> RequestError:
    cause = f"the row is longer than the limit of {MOST_ROW_CHARACTERS:,} characters"
    return RequestError(Problem(where, cause, "close any open quote, or split it; a .txt file may be of any length"))


def too_deep(where: str) -> RequestError:
    cause = f"the row is nested deeper than the limit of {MOST_NESTING} levels"
    return RequestError(Problem(where, cause, "flatten it"))


def check_nesting(value: Any, where: str) -> None:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for items in containers if not {dict, list}.isdisjoint(map(type, items)) for item in items]
    raise too_deep(where)


def truth(value: Any) -> bool | None:
    """Yes or no, as JSON or a table's cell writes it. None for any other value."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def shown(value: Any, most: int = 40) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= most else text[:most] + "..."


def folded(name: object) -> str:
    return str(name).strip().casefold().replace(" ", "_")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
