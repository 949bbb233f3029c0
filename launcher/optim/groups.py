"""Parameter groups: which settings each trained parameter is updated with."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from launcher.config.schema.train import OptimConfig
from launcher.errors import Problem, collect
from launcher.models.adapter_names import plain_name
from launcher.models.blueprint import Blueprint
from launcher.models.patterns import matching
from launcher.shards.model_plan import parents


class GroupSettings(NamedTuple):
    lr_scale: float = 1.0
    weight_decay: float | None = None
    """None leaves it to `optim.weight_decay`, and so perhaps to the optimizer's own default."""

    def applied_to(self, optim: OptimConfig) -> OptimConfig:
        """The config of an optimizer for this group alone. Its rate is scaled at each step."""
        if self.weight_decay is None:
            return optim
        args = {key: value for key, value in optim.args.items() if key != "weight_decay"}
        return replace(optim, weight_decay=self.weight_decay, args=args)


def trained_names(blueprint: Blueprint) -> list[str]:
    return [name for name in blueprint.shapes if name not in blueprint.buffers and name not in blueprint.frozen]


def group_settings(optim: OptimConfig, blueprint: Blueprint) -> dict[str, GroupSettings]:
    """Of each trained parameter of the unsplit model. A shard's shape has no say in them."""
    chosen = {
        name: group for group, names in zip(optim.groups, _members(optim, blueprint, []), strict=True) for name in names
    }
    settings = {}
    for name in trained_names(blueprint):
        group = chosen.get(name, {})
        decay = group.get("weight_decay")
        if decay is None and optim.decay == "matrices" and len(blueprint.shapes[name]) < 2:
            decay = 0.0
        if not set(blueprint.indexers).isdisjoint(parents(name)):  # torch skips a parameter that has no gradient.
            decay = 0.0
        settings[name] = GroupSettings(float(group.get("lr_scale", 1.0)), None if decay is None else float(decay))
    return settings


def by_settings(settings: dict[str, GroupSettings]) -> dict[GroupSettings, list[str]]:
    groups: dict[GroupSettings, list[str]] = {}
    for name, own in settings.items():
        groups.setdefault(own, []).append(name)
    return groups


def group_problems(optim: OptimConfig, blueprint: Blueprint) -> Iterator[Problem]:
    """The patterns that would change nothing."""
    problems: list[Problem] = []
    _members(optim, blueprint, problems)
    return iter(problems)


def without_idle_patterns(optim: OptimConfig, blueprint: Blueprint) -> OptimConfig:
    """For a model that was scaled down, and so may lack the layers that a pattern names."""
    groups: list[dict[str, object]] = []
    for group in optim.groups:
        patterns = [
            pattern
            for pattern in group["match"]
            if not any(group_problems(replace(optim, groups=[*groups, {"match": [pattern]}]), blueprint))
        ]
        if patterns:
            groups.append(group | {"match": patterns})
    return replace(optim, groups=groups)


def _members(optim: OptimConfig, blueprint: Blueprint, problems: list[Problem]) -> list[set[str]]:
    """The trained parameters of each of `optim.groups`. A tied one is matched by any of its names."""
    trained = set(trained_names(blueprint))
    if not trained or not optim.groups:
        return [set() for _ in optim.groups]
    inside: dict[str, set[str]] = {}
    for name in (*blueprint.shapes, *blueprint.aliases):
        for holder in (*parents(plain_name(name)), plain_name(name)):
            inside.setdefault(holder, set()).add(blueprint.aliases.get(name, name))

    members: list[set[str]] = []
    for index, group in enumerate(optim.groups):
        key, free = f"optim.groups[{index}].match", trained.difference(*members)
        members.append(set())
        for pattern in group["match"]:
            with collect(problems):
                found = {name for holder in matching(inside, pattern, key) for name in inside[holder]}
                members[-1] |= found & free
                if not found & trained:
                    cause = f"the pattern {pattern!r} matches nothing that is trained, only the likes of {min(found)}"
                    problems.append(Problem(key, cause, "leave it out, or train those with model.trainable"))
                elif not found & free:
                    cause = f"the pattern {pattern!r} matches nothing that an earlier group has not taken"
                    problems.append(Problem(key, cause, "the first group that matches wins, so put this one first"))
    return members
