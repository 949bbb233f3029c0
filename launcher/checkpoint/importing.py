"""Turn another system's checkpoint into one of ours."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoint.describe import describe_model, listed
from launcher.checkpoint.destination import Destination
from launcher.checkpoint.foreign import ForeignCheckpoint
from launcher.checkpoint.foreign.huggingface import PUBLISHED
from launcher.checkpoint.manifest import Key, Metadata, ShardFile, chunks_of
from launcher.checkpoint.mapping import Mapped, Slots, by_name
from launcher.checkpoint.rules import Rule
from launcher.checkpoint.stream import Stream
from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, refuse
from launcher.shards import Box


def import_checkpoint(
    path: Path,
    source: ForeignCheckpoint,
    destination: Destination,
    stream: Stream,
    rules: Sequence[Rule] | None = None,
    model: ModelConfig | None = None,
) -> None:
    """With a `model` the tensors must come out as exactly that model's. Without, `rules` must cover them all."""
    destination.check(path)
    mapped = Mapped(by_name(source.tensors))
    for rule in rules or ():
        mapped.apply(rule)
    metadata = Metadata(counters=source.counters, imported_from=f"{source.kind}: {path.resolve()}")
    anew = [rule for rule in rules or () if rule.action == "initialise"]
    if model:
        named, metadata = _for_model(path, source, mapped.tensors, rules or (), model, metadata, stream)
        metadata = replace(metadata, origin=_origin(path, source, model, is_mapped=bool(rules)))
    else:
        refuse(_problems_without_model(path, mapped, rules, anew))
        named = mapped.tensors
        metadata = replace(
            metadata, aliases={name: stored for name, stored in source.aliases.items() if stored in named}
        )
    tensors = {Key(slot, name): tensor for name, slots in named.items() for slot, tensor in slots.items()}
    if not tensors:
        refuse([Problem(str(path), "no tensor is left to import", "check the source and the rules")])
    chunks = [
        chunk for key, tensor in tensors.items() for chunk in chunks_of(key, tensor.dtype, Box.whole(tensor.shape))
    ]
    with destination.writing(path) as folder:
        stream.write_checkpoint(folder, metadata, tensors, [ShardFile(0, chunks)])


def _problems_without_model(
    path: Path, mapped: Mapped, rules: Sequence[Rule] | None, anew: Sequence[Rule]
) -> Iterator[Problem]:
    for rule in anew:
        yield Problem(rule.where, "only a model can initialise a tensor", "name one, as in model=hf model.path=FOLDER")
    if rules is not None and (left := sorted(mapped.tensors.keys() - mapped.covered)):
        yield Problem(str(path), f"no rule covers {listed(left)}", "add a rule for each: `keep` or `drop` will do")


def _for_model(
    path: Path,
    source: ForeignCheckpoint,
    tensors: dict[str, Slots],
    rules: Sequence[Rule],
    model: ModelConfig,
    metadata: Metadata,
    stream: Stream,
) -> tuple[dict[str, Slots], Metadata]:
    from launcher.checkpoint.matching import match_model
    from launcher.checkpoint.published.folder import vocab_size_in
    from launcher.checkpoint.published.presets import compare_preset
    from launcher.models.blueprint import Blueprint

    blueprint, notes = Blueprint(model), source.notes
    fresh: set[str] = set()
    problems = []
    for rule in (rule for rule in rules if rule.action == "initialise"):
        for pattern in rule.sources:
            names = [name for name in (*blueprint.shapes, *blueprint.aliases) if pattern.match(name) is not None]
            fresh |= {blueprint.aliases.get(name, name) for name in names}
            if not names:
                problems.append(Problem(rule.where, f"{pattern.text} matches no tensor of the model", "correct it"))
    match = match_model(blueprint, tensors, fresh, stream, source.kind == PUBLISHED, vocab_size_in(source.config))
    for names, cause, fix in (
        (match.unused, "the model has no place for", "rename or drop them with --map"),
        (match.missing, "nothing fills the model's", "rename tensors to these, or initialise them, with --map"),
        (match.misfits, "these do not fit the model:", "name the right model, or change them with --map"),
    ):
        problems += [Problem(str(path), f"{cause} {listed(names)}", fix)] if names else []
    refuse(problems)
    if not rules:
        notes += compare_preset(replace(model, path=str(path)), blueprint.hf_config, source.config)
    if match.ignored:
        notes.append(f"left out, because the model does not load them either: {listed(match.ignored, 3)}")
    if match.grown:
        notes.append(f"grown for the new tokens, by rows that are the mean of the old ones: {listed(match.grown)}")
    if match.new_adapters:
        notes.append("the source has no LoRA adapters, so a run starts them anew")
    return match.tensors, replace(
        describe_model(metadata, blueprint, model), fresh=sorted({*fresh, *match.new_adapters})
    )


def _origin(path: Path, source: ForeignCheckpoint, model: ModelConfig, is_mapped: bool) -> dict[str, Any]:
    from launcher.checkpoint.origin import origin_at

    if source.config and not is_mapped:
        return origin_at(replace(model, path=str(path if path.is_dir() else path.parent)), has_weights=True)
    return origin_at(model, has_weights=False)
