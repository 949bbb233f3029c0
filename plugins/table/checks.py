"""Why a model's tables cannot be trained exactly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher import Config, Problem
from launcher.toolkit import Degrees, ModelPlan, is_in_layers

from .cuts import STYLE, table_names, takes_any_ids
from .settings import KEY, TableSettings

if TYPE_CHECKING:
    from launcher import Blueprint


def layout_problems(plan: ModelPlan, config: Config, degrees: Degrees) -> Iterator[Problem]:
    instead = "use parallel.dp or parallel.sharding instead"
    for table in table_names(plan):
        cut = plan.tensors[f"{table}.weight"]
        by_sequence = config.parallel.sequence_parallel and cut.get("by_sequence", is_in_layers(cut))
        if config.engine.name != "torch":
            yield Problem("engine", f"{config.engine.name} cannot train the table {table}", "leave engine out")
        elif degrees.pp > 1 and len(cut.get("place", ())) != 1:
            yield Problem("parallel.pp", f"the table {table} is not looked up on one stage alone", instead)
        elif degrees.mp > 1 and (cut.keys() & {"sections", "in_block"} or by_sequence):
            yield Problem("parallel.mp", f"the table {table} is looked up in a part that mp splits", instead)
        elif takes_any_ids(plan, table) and degrees.size("sep", "cp") > 1:
            axis = "sep" if degrees.sep > 1 else "cp"
            yield Problem(f"parallel.{axis}", f"several ranks would count each id that {table} is shown", instead)


def model_problems(blueprint: Blueprint, config: Config, settings: TableSettings) -> Iterator[Problem]:
    trace = blueprint.trace
    for table in table_names(blueprint.plan):
        lookups = [call.output for call in trace.calls.get(table, ())]
        if f"{table}.weight" in trace.sources(trace.logits, lookups):
            cause = f"the model reads the weight of {table} other than by a lookup, and no rank holds it whole"
            yield Problem("model.plan.styles", cause, f"call the module with ids, or take the style {STYLE} away")
        skipped, padding = blueprint.model.get_submodule(table).padding_idx, config.data.slots.padding
        if config.data.kind == "slots" and skipped not in (None, padding):
            cause = f"slots are padded with {padding}, and {table} skips the id {skipped}"
            yield Problem("data.slots.padding", cause, f"set it to {skipped}, or change the module's padding_idx")
        if takes_any_ids(blueprint.plan, table):
            yield from _counting_problems(blueprint, table, config, settings)
    for table in set(blueprint.patterns.named(STYLE)).intersection(blueprint.adapted):
        yield Problem("model.lora.target_modules", f"the table {table} cannot have an adapter", "leave it out")


def counts_clicks(blueprint: Blueprint, table: str) -> bool:
    """Whether a sample has one label, and the table is given each sample's ids as one row or one bag."""
    if blueprint.inputs is None or blueprint.inputs.example["labels"].size != 1:
        return False
    return all(call.output.shape[:-1][:1] == (1,) for call in blueprint.trace.calls.get(table, ()))


def _counting_problems(blueprint: Blueprint, table: str, config: Config, settings: TableSettings) -> Iterator[Problem]:
    if blueprint.task != "custom" or blueprint.inputs is None:
        cause = f"{table} would count the padding of a row of tokens, which depends on the layout"
        yield Problem(f"{KEY}.any_ids", cause, "it is for a module of your own that takes named tensors")
        return
    # Rows of unequal shapes are padded with zeros for a model that takes a mask or a length.
    given, module = blueprint.inputs.join([blueprint.inputs.example]), blueprint.model.get_submodule(table)
    may_be_padded = any("mask" in name or "length" in name for name in given) and config.data.kind != "slots"
    if module.padding_idx == module.num_embeddings - 1:
        cause = f"{table} would skip the id {module.padding_idx}, since torch turns a padding_idx of -1 into that"
        yield Problem(f"{KEY}.any_ids", cause, "pad with 0, and give the module padding_idx=0")
    elif may_be_padded and module.padding_idx != 0:
        cause = f"{table} would count the zeros that pad a microbatch, whose number depends on the layout"
        yield Problem(f"{KEY}.any_ids", cause, "give the module padding_idx=0")
    if settings.click_weight != 1 and not counts_clicks(blueprint, table):
        cause = f"{table} counts no clicks: that needs one label a sample, and its ids as one row or one bag"
        yield Problem(f"{KEY}.click_weight", cause, "leave it out, or give the table ids with the batch on dim 0")
