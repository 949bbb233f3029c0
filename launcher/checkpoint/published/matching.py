"""Find a model's tensors among saved ones as `from_pretrained` does, by running transformers' own conversions."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from launcher.checkpoint.published.tracing import SliceMapping, Tracer, Untraceable, as_is
from launcher.compat.transformers_files import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from launcher.models.adapter_names import plain_name
from launcher.models.blueprint import Blueprint

Shape = tuple[int, ...]

# Constants that older versions of transformers saved, and that the models now compute.
_COMPUTED = re.compile(r"rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$|(^|\.)position_ids$")


@dataclass(frozen=True)
class Target:
    """The unsplit model whose tensors are looked for, under the names that it has without adapters."""

    shapes: Mapping[str, Shape]
    aliases: Mapping[str, str]
    prefix: str = ""
    conversions: Sequence[Any] = ()
    config: Any = None
    vocab_size: int | None = None

    @staticmethod
    def of(blueprint: Blueprint) -> "Target":
        return Target(
            {plain_name(name): shape for name, shape in blueprint.shapes.items()},
            {plain_name(alias): plain_name(name) for alias, name in blueprint.aliases.items()},
            getattr(blueprint.model, "base_model_prefix", ""),
            blueprint.conversions,
            getattr(blueprint.model, "config", None),
            getattr(blueprint.hf_config.get_text_config(), "vocab_size", None),
        )

    def get_parameter(self, name: str) -> SimpleNamespace:
        """Conversions ask the model for shapes through this method. A rank's own model has been cut by now."""
        return SimpleNamespace(shape=self.shapes[self.aliases.get(name, name)], dtype=torch.float32)


@dataclass
class Match:
    places: dict[str, list[SliceMapping]] = field(default_factory=dict)
    """Where each of the model's tensors lies in the saved ones. A tied one is here by each name that was saved."""
    grown: set[str] = field(default_factory=set)
    """Those that have more rows than were saved, since the vocabulary has grown."""
    misfits: dict[str, str] = field(default_factory=dict)
    """Those that were saved in a way that does not fit the model, and how."""
    unused: list[str] = field(default_factory=list)
    """The saved tensors that the model has no place for."""

    def names_of(self, name: str, target: Target) -> list[str]:
        """The names by which a tensor was found. There are several if it is tied and was saved more than once."""
        tied = (alias for alias, stored in target.aliases.items() if stored == name)
        return [one for one in (name, *tied) if one in self.places]

    def missing(self, target: Target) -> list[str]:
        seen = {target.aliases.get(name, name) for name in (*self.places, *self.misfits)}
        return [name for name in target.shapes if name not in seen]


def is_computed(name: str) -> bool:
    return bool(_COMPUTED.search(name))


def match_tensors(target: Target, saved: Mapping[str, Shape], saved_vocab_size: int | None = None) -> Match:
    """`saved_vocab_size` is that of the config beside the tensors. Only from that size may embeddings grow."""
    wanted = dict(target.shapes) | {alias: target.shapes[name] for alias, name in target.aliases.items()}
    match = Match()
    converted, plain, match.unused = _sort(target, wanted, saved)
    found = {name: (saved[source], [as_is(source, saved[source])]) for name, source in plain.items()}
    for first_name, (converter, sources) in converted.items():
        try:
            found |= _convert(target, first_name, converter, sources, saved)
        except Untraceable as error:
            match.misfits[first_name] = f"transformers computes {first_name} from {sources[0][0]} ({error})"
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            match.misfits[first_name] = f"{sources[0][0]} and the tensors beside it cannot be joined: {error}"
    for name, (shape, places) in found.items():
        if name not in wanted:
            continue
        needed, used = wanted[name], list(dict.fromkeys(place.source for place in places))
        is_longer = bool(shape) and shape[0] == saved_vocab_size and needed == (target.vocab_size, *shape[1:])
        if is_longer and needed > shape and places == [as_is(used[0], shape)]:
            match.grown.add(name)
        elif shape != needed:
            what = used[0] if len(used) == 1 else f"{name}, made of {len(used)} tensors,"
            match.misfits[name] = f"{what} is {list(shape)} there and {list(needed)} in the model"
            continue
        match.places[name] = places
    return match


def _sort(
    target: Target, wanted: Collection[str], saved: Mapping[str, Shape]
) -> tuple[dict[str, tuple[Any, list[tuple[str, str]]]], dict[str, str], list[str]]:
    """The saved names in three: by the converter that takes them, those that are only renamed, and the rest."""
    # A renaming may keep notes on the names that it has seen.
    conversions = deepcopy(list(target.conversions))
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    present = dict.fromkeys(wanted, True)
    converted: dict[str, tuple[Any, list[tuple[str, str]]]] = {}
    plain, unused = {}, []
    for source in sorted(saved, key=dot_natural_key):
        name, pattern = rename_source_key(source, renamings, converters, target.prefix or None, present)
        if name not in wanted and source in wanted:
            name, pattern = source, None
        if name not in wanted or (pattern is None and name in plain):
            unused.append(source)
        elif pattern is None:
            plain[name] = source
        else:
            converted.setdefault(name, (by_pattern[pattern], []))[1].append((source, pattern))
    return converted, plain, unused


def _convert(
    target: Target, first_name: str, converter: Any, sources: list[tuple[str, str]], saved: Mapping[str, Shape]
) -> Iterator[tuple[str, tuple[Shape, list[SliceMapping]]]]:
    converter, tracer = deepcopy(converter), Tracer()
    for source, pattern in sources:
        converter.add_tensor(first_name, source, pattern, tracer.blank(source, saved[source]))
    with tracer:
        results = converter.convert(first_name, model=target, config=target.config)
    for name, result in results.items():
        tensor = result[0] if isinstance(result, list) else result
        yield name, (tuple(tensor.shape), tracer.places(tensor))
