"""Checks of `optim` that need no model."""

import math
from collections.abc import Iterator
from typing import Any

from launcher.config.keys import choose_from
from launcher.config.schema.train import OptimConfig
from launcher.errors import Problem

_NUMBERS = ("lr_scale", "weight_decay")


def optim_problems(optim: OptimConfig) -> Iterator[Problem]:
    if optim.name == "muon" and not optim._target_ and not 0 < optim.momentum < 1:
        fix = "use a number between 0 and 1, such as the 0.95 that optim=muon sets"
        yield Problem("optim.momentum", f"cannot be {optim.momentum} for Muon", fix)
    for index, group in enumerate(optim.groups):
        yield from _group_problems(f"optim.groups[{index}]", group)


def _group_problems(key: str, group: dict[str, Any]) -> Iterator[Problem]:
    for name in group:
        if name not in ("match", *_NUMBERS):
            yield Problem(f"{key}.{name}", "no such key", choose_from(str(name), ("match", *_NUMBERS)))
    patterns = group.get("match")
    if not (isinstance(patterns, list) and patterns and all(isinstance(one, str) and one for one in patterns)):
        cause = f"cannot be {patterns!r}" if "match" in group else "is missing"
        yield Problem(f"{key}.match", cause, "use a list of patterns, such as [embed_tokens,lm_head]")
    for name in _NUMBERS:
        value = group.get(name, 0)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            yield Problem(f"{key}.{name}", f"cannot be {value!r}", "use a number, at least 0, or leave it out")
