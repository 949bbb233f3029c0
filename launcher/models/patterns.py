"""The plan of a model: its family's from conf/plans, with the user's on top, and its patterns resolved to names."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

import yaml
from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.config.schema.model import PlanConfig
from launcher.config.targets import blaming, find_target
from launcher.errors import Problem, RequestError, refuse
from launcher.models.hooks import map_input, map_output

LINEAR = (nn.Linear, Conv1D)
_KINDS: dict[str, Any] = {
    "column": LINEAR,
    "row": LINEAR,
    "fused": LINEAR,
    "embedding": nn.Embedding,
    "head": nn.Linear,
}
SEQUENCE_BEGIN, SEQUENCE_END = "sequence_begin", "sequence_end"
SPLIT_STYLES = tuple(_KINDS)
_STYLES = (*SPLIT_STYLES, "replicated", SEQUENCE_BEGIN, SEQUENCE_END)


def is_inside(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")


def matching(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """The names that end in `pattern`, from a dot on, apart from those inside another. None at all is an error."""
    names = list(names)
    found = dict.fromkeys(name for name in names if name and fnmatchcase("." + name, "*." + pattern))
    if not found:
        tails = {
            ".".join(parts[start:]) for name in names for parts in [name.split(".")] for start in range(len(parts))
        }
        nearest = get_close_matches(pattern, tails, n=1)
        fix = f"did you mean {nearest[0]!r}?" if nearest else f"the model's names look like {names[len(names) // 2]!r}"
        raise RequestError(Problem(key, f"the pattern {pattern!r} matches nothing", fix))
    return [name for name in found if not any(parent in found for parent in parents(name))]


def parents(name: str) -> Iterator[str]:
    """The modules that hold `name`, innermost first, without the model itself."""
    while name := name.rpartition(".")[0]:
        yield name


class PlanPatterns:
    """Making one also attaches its input and output hooks to the model."""

    def __init__(self, given: PlanConfig, model: nn.Module, model_type: str) -> None:
        plan, modules = _merged(given, model, model_type), dict(model.named_modules())
        self.styles = {
            name: style
            for pattern, style in plan.styles.items()
            for name in matching(modules, pattern, "model.plan.styles")
        }
        refuse(problem for name, style in self.styles.items() for problem in _style_problems(modules[name], style))
        self.layers = matching(modules, plan.layers, "model.plan.layers") if plan.layers else []
        self.units = [name for pattern in plan.units for name in matching(modules, pattern, "model.plan.units")]
        self.head_counts, self.head_widths = tuple(plan.head_counts), tuple(plan.head_widths)
        for key, attach in (("inputs", map_input), ("outputs", map_output)):
            for pattern, function in getattr(plan, key).items():
                for name in matching(modules, pattern, f"model.plan.{key}"):
                    attach(modules[name], find_target(f"model.plan.{key}", function))

    def named(self, style: str) -> list[str]:
        return [name for name, its_style in self.styles.items() if its_style == style]

    def keeps_whole(self, name: str) -> bool:
        return any(self.styles.get(module) == "replicated" for module in (name, *parents(name)))


def _merged(given: PlanConfig, model: nn.Module, model_type: str) -> PlanConfig:
    family = files("launcher.conf") / "plans" / f"{model_type}.yaml"
    sources: list[Any] = [yaml.safe_load(family.read_text())] if family.is_file() else []
    plan = PlanConfig()
    with blaming("model.plan._target_", "return a dict with keys of model.plan, such as styles and layers"):
        sources += [find_target("model.plan._target_", given._target_)(model)] if given._target_ else []
        for source in (*sources, asdict(given)):
            values = {key: value for key, value in source.items() if value}
            joined = {key: getattr(plan, key) | value for key, value in values.items() if isinstance(value, dict)}
            plan = replace(plan, **values | joined)
    return plan


def _style_problems(module: nn.Module, style: str) -> Iterator[Problem]:
    if style not in _STYLES:
        yield Problem("model.plan.styles", f"there is no style {style!r}", f"use one of {', '.join(_STYLES)}")
    elif not isinstance(module, _KINDS.get(style, nn.Module)):
        cause = f"a {type(module).__name__} cannot have the style {style}"
        yield Problem(
            "model.plan.styles", cause, f"name {'an embedding' if style == 'embedding' else 'a linear layer'}"
        )
