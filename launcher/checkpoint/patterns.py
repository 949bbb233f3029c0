"""Tensor names with wildcards: `{layer}` stands for a number, under any label, and `*` for any text."""

import re
from collections.abc import Mapping
from itertools import count

_WILDCARD = re.compile(r"(\{\w+\}|\*)")
Binding = Mapping[str, str]


class Pattern:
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
