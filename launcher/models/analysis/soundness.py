"""Requests that would run, and train something other than what one process trains. Plugins check their own axes."""

from collections.abc import Iterator

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.models.building import tasks_of_type
from launcher.shards.model_plan import is_inside, parents
from launcher.topology import Degrees


def soundness_problems(config: Config, degrees: Degrees, blueprint: Blueprint) -> Iterator[Problem]:
    if blueprint.looks_ahead:
        switches = [key for key in ("is_decoder", "causal") if getattr(blueprint.hf_config, key, None) is False]
        fix = f"set model.config.{switches[0]}=true" if switches else "train a causal language model"
        if others := [task for task in tasks_of_type(blueprint.hf_config.model_type) if task not in tasks.NEXT_TOKEN]:
            fix = f"set model.task to one of: {', '.join(others)}; or, only to generate text with it, {fix}"
        yield Problem("model", f"it cannot learn to predict the next token: {blueprint.looks_ahead}", fix)
        return
    changing = blueprint.running_statistics
    if changing and (degrees.world > 1 or config.train.recompute):
        cause = f"its forward pass changes the buffer {changing[0]}, whose value would depend on the layout"
        fix = "use one rank and no train.recompute; or, in place of a batch norm, a group or layer norm"
        yield Problem("model", cause, fix)
    if config.data.pack and (reason := cannot_pack(blueprint, config.data.seq_len)):
        yield Problem("data.pack", f"packed rows would see each other: {reason}", "use data.pack=false")
    yield from _unit_problems(blueprint, config.data.pack)


def cannot_pack(blueprint: Blueprint, seq_len: int) -> str | None:
    if blueprint.mixes_tokens_itself:
        return blueprint.mixes_tokens_itself
    if seq_len > (limit := blueprint.fixed_rope_length):
        return f"past {limit} tokens its rotary frequencies depend on the longest row"
    return None


def masks_are_plain(blueprint: Blueprint) -> bool:
    """Whether the model's attention masks go to nothing but attention that our kernels compute."""
    trace = blueprint.trace
    if not trace.reads_tokens or not trace.attention or trace.attention.keys() - blueprint.plain_attention.keys():
        return False
    if any(mixer.takes_mask for mixer in blueprint.plan.mixers):
        return False
    # A model may touch its masks between the layers, as in slicing them. The probe runs it without any.
    return not trace.reading_masks or (not blueprint.plan.mixers and not blueprint.mixes_tokens_itself)


def _unit_problems(blueprint: Blueprint, packs: bool) -> Iterator[Problem]:
    parts, tied = blueprint.parts, [*blueprint.aliases, *blueprint.aliases.values()]
    for unit in blueprint.patterns.units:
        placed = any(is_inside(unit, holder) for holder in (*parts.before, *parts.layers))
        if not placed or len(blueprint.trace.calls.get(unit, ())) != 1 or any(is_inside(name, unit) for name in tied):
            fix = "name modules that are called once, ahead of the layers or inside them, and have no tied weight"
            yield Problem("model.plan.units", f"{unit} cannot be gathered on its own", fix)
            return
        if packs and (mixer := next((one.name for one in blueprint.plan.mixers if one.name in parents(unit)), None)):
            cause = f"{unit} runs once for each document of a packed row, so it cannot be gathered on its own"
            yield Problem("model.plan.units", cause, f"name {mixer} instead, or use data.pack=false")
            return
