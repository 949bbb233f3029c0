"""Imported tensors, each with its optimizer state, as those of a model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from launcher.checkpoint.compare import largest_difference
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import WEIGHT
from launcher.checkpoint.mapping import Slots, each_slot
from launcher.checkpoint.published.matching import Match, Target, is_computed, match_tensors
from launcher.checkpoint.published.tracing import as_is
from launcher.checkpoint.published.weights import matched_tensor
from launcher.checkpoint.stream import Stream
from launcher.compat.transformers_files import keys_ignored_on_load
from launcher.models.blueprint import Blueprint
from launcher.models.lora import is_adapter, plain_name


@dataclass
class Imported:
    tensors: dict[str, Slots] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """Those that `from_pretrained` passes over as well."""
    new_adapters: list[str] = field(default_factory=list)
    grown: list[str] = field(default_factory=list)


def match_model(
    blueprint: Blueprint,
    tensors: dict[str, Slots],
    fresh: Collection[str],
    stream: Stream,
    is_published: bool,
    saved_vocab_size: int | None,
) -> Imported:
    """A folder that `is_published` is always converted. Any other source may hold the model's own state dict."""
    target, result = Target.of(blueprint), Imported()
    tensors = {plain_name(name): slots for name, slots in tensors.items()}
    shapes = {name: next(iter(slots.values())).shape for name, slots in tensors.items()}
    match = None if is_published else _by_own_names(target, shapes)
    match = match or match_tensors(target, shapes, saved_vocab_size)
    has_adapters = any(map(is_adapter, match.places))
    missing = set(match.missing(target))
    for name in blueprint.shapes:
        if name in fresh:
            continue
        if plain_name(name) in missing:
            if is_adapter(name) and not has_adapters:
                result.new_adapters.append(name)
            else:
                result.missing.append(name)
        elif found := match.names_of(plain_name(name), target):
            try:
                first, *copies = (_with_state(one, target, match, tensors) for one in found)
            except ValueError as error:
                result.misfits.append(f"{name}: {error}")
                continue
            result.tensors[name] = max([first, *copies], key=len)
            for other, copy in zip(found[1:], copies, strict=True):
                if largest_difference(first[WEIGHT], copy[WEIGHT], stream):
                    result.misfits.append(f"{other} differs from {found[0]}, and the model ties them")
    replaced = set(map(plain_name, fresh))
    result.misfits += [why for name, why in match.misfits.items() if target.aliases.get(name, name) not in replaced]
    result.grown = sorted(match.grown - replaced)
    for name in match.unused:
        if _is_passed_over(name, blueprint, is_published):
            result.ignored.append(name)
        else:
            result.unused.append(name)
    return result


def _by_own_names(target: Target, shapes: dict[str, tuple[int, ...]]) -> Match | None:
    if any(shapes.get(name) != shape for name, shape in target.shapes.items()):
        return None
    known = [name for name, shape in shapes.items() if target.shapes.get(target.aliases.get(name, name)) == shape]
    return Match({name: [as_is(name, shapes[name])] for name in known}, unused=sorted(shapes.keys() - set(known)))


def _with_state(name: str, target: Target, match: Match, tensors: dict[str, Slots]) -> Slots:
    def one_slot(sources: list[str], values: Sequence[LazyTensor]) -> LazyTensor:
        return matched_tensor(name, target, match, dict(zip(sources, values, strict=True)))

    sources = list(dict.fromkeys(place.source for place in match.places[name]))
    if name in match.grown and len(tensors[sources[0]]) > 1:
        raise ValueError("its new rows have no optimizer state, so it needs --weights-only")
    return each_slot([tensors[source] for source in sources], partial(one_slot, sources))


def _is_passed_over(name: str, blueprint: Blueprint, is_published: bool) -> bool:
    if is_computed(name) or any(re.search(pattern, name) for pattern in keys_ignored_on_load(blueprint.model)):
        return True
    # The causal LM of some composite models is their text model alone, which leaves the towers over.
    is_text_alone = getattr(blueprint.model, "config", blueprint.hf_config) is not blueprint.hf_config
    return is_published and is_text_alone and not blueprint.config._target_ and "language_model" not in name
