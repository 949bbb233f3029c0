"""The YAML file of `launch import --map`: a list of rules, each an action on the tensors that a pattern matches."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from launcher.checkpoint.dtypes import BY_NAME, is_float
from launcher.config.yaml_files import parse_yaml, read_text
from launcher.errors import Problem, RequestError, refuse

# action -> (the options that it needs, those that it may have)
_ACTIONS: dict[str, tuple[set[str], set[str]]] = {
    "rename": ({"to"}, set()),
    "concatenate": ({"to"}, {"dim"}),
    "split": ({"to"}, {"dim", "sizes"}),
    "transpose": (set(), {"dims"}),
    "cast": ({"dtype"}, set()),
    "drop": (set(), set()),
    "keep": (set(), set()),
    "initialise": (set(), set()),
}
_FIX = "docs/checkpoints.md lists the rules"
_WILDCARD = re.compile(r"(\{\w+\}|\*)")
Binding = Mapping[str, str]


class Pattern:
    """A tensor name with wildcards: `{layer}` stands for a number, under any label, and `*` for any text."""

    def __init__(self, text: str) -> None:
        self.text = text
        pieces, stars = _WILDCARD.split(text), count(1)
        self._literals = pieces[::2]
        # The stars of two patterns pair up by position.
        self._labels = [f"*{next(stars)}" if wildcard == "*" else wildcard for wildcard in pieces[1::2]]
        groups = ["([0-9]+)" if label.startswith("{") else "(.*)" for label in self._labels]
        self._regex = re.compile(self._interleave(groups, escape=True))
        self.wildcards = frozenset(self._labels)

    def match(self, name: str) -> Binding | None:
        """The value of each wildcard in `name`, or None if it does not match."""
        found = self._regex.fullmatch(name)
        binding = dict(zip(self._labels, found.groups(), strict=True)) if found else None
        return binding if binding is not None and self.fill(binding) == name else None

    def fill(self, binding: Binding) -> str:
        return self._interleave([binding[label] for label in self._labels])

    def _interleave(self, values: list[str], escape: bool = False) -> str:
        literals = map(re.escape, self._literals) if escape else self._literals
        return "".join(literal + value for literal, value in zip(literals, [*values, ""], strict=True))


@dataclass(frozen=True)
class Rule:
    where: str
    action: str
    sources: tuple[Pattern, ...]
    targets: tuple[Pattern, ...]
    dim: int
    dims: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: str

    def error(self, cause: str, fix: str = _FIX) -> RequestError:
        return RequestError(Problem(self.where, cause, fix))


def read_rules(path: Path) -> list[Rule]:
    text = read_text(path)
    if re.match(r"(\s*(#.*|---)\n)*\s*- ", text):
        raise RequestError(Problem(str(path), "it is a bare list", "put the line `rules:` above the first rule"))
    document = parse_yaml(text, path)
    entries = document.get("rules")
    if set(document) != {"rules"} or not isinstance(entries, list):
        raise RequestError(Problem(str(path), "it should hold one key, `rules`, with a list under it", _FIX))
    places = [f"{path}, rule {number}" for number in range(1, len(entries) + 1)]
    entries = [_one_spelling(entry) for entry in entries]
    refuse(Problem(at, fault, _FIX) for at, entry in zip(places, entries, strict=True) for fault in _faults(entry))
    rules = [_rule(at, entry) for at, entry in zip(places, entries, strict=True)]
    refuse(Problem(rule.where, fault, _FIX) for rule in rules for fault in _wildcard_faults(rule))
    return rules


def _one_spelling(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {"initialise" if key == "initialize" else key: value for key, value in entry.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _faults(entry: Any) -> Iterator[str]:
    actions = [key for key in entry if key in _ACTIONS] if isinstance(entry, dict) else []
    if len(actions) != 1:
        yield f"a rule has exactly one of the keys {', '.join(_ACTIONS)}"
        return
    (action,) = actions
    needed, optional = _ACTIONS[action]
    yield from (f"{action} needs `{key}`" for key in needed - entry.keys())
    yield from (f"{action} takes no `{key}`" for key in entry.keys() - {action, *needed, *optional})
    for key in {action, "to"} & entry.keys():
        names = _listed(entry[key])
        if not names or not all(isinstance(name, str) and name for name in names):
            yield f"`{key}` should be a name or a list of names; quote one that starts with * or {{"
        elif len(names) > 1 and (action == "rename" or (action, key) in (("concatenate", "to"), ("split", "split"))):
            yield f"`{key}` should be one name"
    if type(entry.get("dim", 0)) is not int:
        yield "`dim` should be a whole number"
    dims, sizes = _listed(entry.get("dims", [0, 1])), _listed(entry.get("sizes", []))
    if len(dims) != 2 or any(type(dim) is not int for dim in dims):
        yield "`dims` should be the two dims to swap, such as [0, 1]"
    if any(type(size) is not int or size < 1 for size in sizes):
        yield "`sizes` should be positive whole numbers"
    elif sizes and len(sizes) != len(_listed(entry.get("to"))):
        yield "`sizes` should have one number for each name in `to`"
    dtype = BY_NAME.get(str(entry.get("dtype", "fp32")))
    if dtype is None or not is_float(dtype):
        yield f"{entry['dtype']} is not a floating-point type such as fp32, bf16 or fp16"


def _rule(where: str, entry: dict[str, Any]) -> Rule:
    action = next(key for key in entry if key in _ACTIONS)
    return Rule(
        where,
        action,
        sources=tuple(map(Pattern, _listed(entry[action]))),
        targets=tuple(map(Pattern, _listed(entry.get("to", [])))),
        dim=entry.get("dim", 0),
        dims=tuple(entry.get("dims", (-2, -1))),
        sizes=tuple(_listed(entry.get("sizes", []))),
        dtype=BY_NAME[entry.get("dtype", "fp32")],
    )


def _wildcard_faults(rule: Rule) -> Iterator[str]:
    if not rule.targets:
        return
    for side in (rule.sources, rule.targets):
        if len({pattern.wildcards for pattern in side}) > 1:
            yield "the names of a list should all have the same wildcards"
    source, target = rule.sources[0].wildcards, rule.targets[0].wildcards
    # One number may turn into a first dim, or come out of one: that is how experts are stacked.
    stacked = {"concatenate": source - target, "split": target - source}.get(rule.action, frozenset())
    allowed = stacked if len(stacked) == 1 and min(stacked).startswith("{") else frozenset()
    if odd := (source ^ target) - allowed:
        as_written = sorted("*" if label.startswith("*") else label for label in odd)
        yield f"{', '.join(as_written)} should be on both sides"
