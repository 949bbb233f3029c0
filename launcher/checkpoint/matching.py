"""Imported tensors, each with its optimizer state, as those of a model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from launcher.checkpoint.compare import largest_difference
from launcher.checkpoint.describe import describe_model, listed
from launcher.checkpoint.foreign import ForeignCheckpoint
from launcher.checkpoint.foreign.huggingface import PUBLISHED
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import WEIGHT, Metadata
from launcher.checkpoint.mapping import Slots, each_slot
from launcher.checkpoint.origin import origin_at
from launcher.checkpoint.published.folder import vocab_size_in
from launcher.checkpoint.published.matching import Match, Target, is_computed, match_tensors
from launcher.checkpoint.published.presets import compare_preset
from launcher.checkpoint.published.tracing import as_is
from launcher.checkpoint.published.weights import matched_tensor
from launcher.checkpoint.rules import Rule
from launcher.checkpoint.stream import Stream
from launcher.compat.transformers_files import keys_ignored_on_load
from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, refuse
from launcher.models.adapter_names import is_adapter, plain_name
from launcher.models.blueprint import Blueprint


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


def fit_to_model(
    path: Path,
    source: ForeignCheckpoint,
    tensors: dict[str, Slots],
    rules: Sequence[Rule],
    model: ModelConfig,
    metadata: Metadata,
    stream: Stream,
) -> tuple[dict[str, Slots], Metadata]:
    """The tensors under the model's names, and `metadata` with the model in it. Adds to `source.notes`."""
    blueprint, notes = Blueprint(model), source.notes
    fresh: set[str] = set()
    problems = []
    for rule in (rule for rule in rules if rule.action == "initialise"):
        for pattern in rule.sources:
            names = [name for name in (*blueprint.shapes, *blueprint.aliases) if pattern.match(name) is not None]
            fresh |= {blueprint.aliases.get(name, name) for name in names}
            if not names:
                problems.append(Problem(rule.where, f"{pattern.text} matches no tensor of the model", "correct it"))
    match = _match_model(blueprint, source, tensors, fresh, stream)
    for names, cause, fix in (
        (match.unused, "the model has no place for", "rename or drop them with --map"),
        (match.missing, "nothing fills the model's", "rename tensors to these, or initialise them, with --map"),
        (match.misfits, "these do not fit the model:", "name the right model, or change them with --map"),
    ):
        if names:
            problems.append(Problem(str(path), f"{cause} {listed(names)}", fix))
    refuse(problems)
    if not rules:
        notes += compare_preset(replace(model, path=str(path)), blueprint.hf_config, source.config)
    if match.ignored:
        notes.append(f"left out, because the model does not load them either: {listed(match.ignored, 3)}")
    if match.grown:
        notes.append(f"grown for the new tokens, by rows that are the mean of the old ones: {listed(match.grown)}")
    if match.new_adapters:
        notes.append("the source has no LoRA adapters, so a run starts them anew")
    if source.config and not rules:
        origin = origin_at(replace(model, path=str(path if path.is_dir() else path.parent)), has_weights=True)
    else:
        origin = origin_at(model, has_weights=False)
    metadata = describe_model(metadata, blueprint, model)
    return match.tensors, replace(metadata, fresh=sorted({*fresh, *match.new_adapters}), origin=origin)


def _match_model(
    blueprint: Blueprint, source: ForeignCheckpoint, tensors: dict[str, Slots], fresh: Collection[str], stream: Stream
) -> Imported:
    """A Hugging Face folder is always converted. Any other source may hold the model's own state dict."""
    target, result, is_published = Target.of(blueprint), Imported(), source.kind == PUBLISHED
    tensors = {plain_name(name): slots for name, slots in tensors.items()}
    shapes = {name: next(iter(slots.values())).shape for name, slots in tensors.items()}
    match = None if is_published else _by_own_names(target, shapes)
    match = match or match_tensors(target, shapes, vocab_size_in(source.config))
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
