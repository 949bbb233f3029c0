"""Turn another system's checkpoint into one of ours."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from launcher.checkpoint.describe import listed
from launcher.checkpoint.destination import Destination
from launcher.checkpoint.foreign import ForeignCheckpoint
from launcher.checkpoint.manifest import Key, Metadata, ShardFile, chunks_of
from launcher.checkpoint.mapping import Mapped, by_name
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
    if model:
        # Imported here because it loads torch, which an import without a model may not need.
        from launcher.checkpoint.matching import fit_to_model

        named, metadata = fit_to_model(path, source, mapped.tensors, rules or (), model, metadata, stream)
    else:
        refuse(_problems_without_model(path, mapped, rules))
        named = mapped.tensors
        aliases = {name: stored for name, stored in source.aliases.items() if stored in named}
        metadata = replace(metadata, aliases=aliases)
    tensors = {Key(slot, name): tensor for name, slots in named.items() for slot, tensor in slots.items()}
    if not tensors:
        refuse([Problem(str(path), "no tensor is left to import", "check the source and the rules")])
    chunks = [
        chunk for key, tensor in tensors.items() for chunk in chunks_of(key, tensor.dtype, Box.whole(tensor.shape))
    ]
    with destination.writing(path) as folder:
        stream.write_checkpoint(folder, metadata, tensors, [ShardFile(0, chunks)])


def _problems_without_model(path: Path, mapped: Mapped, rules: Sequence[Rule] | None) -> Iterator[Problem]:
    for rule in rules or ():
        if rule.action == "initialise":
            fix = "name one, as in model=hf model.path=FOLDER"
            yield Problem(rule.where, "only a model can initialise a tensor", fix)
    if rules is not None and (left := sorted(mapped.tensors.keys() - mapped.covered)):
        yield Problem(str(path), f"no rule covers {listed(left)}", "add a rule for each: `keep` or `drop` will do")
