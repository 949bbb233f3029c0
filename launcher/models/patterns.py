"""`model.plan`: the family's patterns from conf/plans with the user's on top, resolved to names of modules."""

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
from launcher.shards.model_plan import parents

LINEAR = (nn.Linear, Conv1D)
_KINDS: dict[str, Any] = {
    "column": LINEAR,
    "row": LINEAR,
    "fused": LINEAR,
    "embedding": nn.Embedding,
    "head": nn.Linear,
}
SEQUENCE_BEGIN, SEQUENCE_END = "sequence_begin", "sequence_end"
SPATIAL, TABLE = "spatial", "table"
WHOLE_MODEL = "."
SPLIT_STYLES = tuple(_KINDS)
_STYLES = (*SPLIT_STYLES, "replicated", SEQUENCE_BEGIN, SEQUENCE_END, SPATIAL, TABLE)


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


class PlanPatterns:
    """Making one also attaches its input and output hooks to the model."""

    def __init__(self, given: PlanConfig, model: nn.Module, model_type: str) -> None:
        modules, own = dict(model.named_modules()), _own_sources(given, model)
        plan = _merged([*_family_sources(model_type), *own])
        self.styles = {
            name: style for pattern, style in plan.styles.items() for name in _styled(modules, pattern, style)
        }
        self.insisted = {name for given in _merged(own).styles.items() for name in _styled(modules, *given)}
        """The modules whose style is the user's own. Those overrule the probes, and a family's do not."""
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


def _styled(names: Iterable[str], pattern: str, style: str) -> list[str]:
    return [""] if (pattern, style) == (WHOLE_MODEL, SPATIAL) else matching(names, pattern, "model.plan.styles")


def _family_sources(model_type: str) -> list[Any]:
    family = files("launcher.conf") / "plans" / f"{model_type}.yaml"
    return [yaml.safe_load(family.read_text())] if family.is_file() else []


def _own_sources(given: PlanConfig, model: nn.Module) -> list[Any]:
    if not given._target_:
        return [asdict(given)]
    with blaming("model.plan._target_", "return a dict with keys of model.plan, such as styles and layers"):
        return [asdict(_merged([find_target("model.plan._target_", given._target_)(model)])), asdict(given)]


def _merged(sources: list[Any]) -> PlanConfig:
    plan = PlanConfig()
    for source in sources:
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
