"""Apply import rules. What a rule does to a weight, it also does to that weight's optimizer state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from launcher.checkpoint.dtypes import is_float
from launcher.checkpoint.lazy import LazyTensor, concatenate
from launcher.checkpoint.manifest import WEIGHT, Key
from launcher.checkpoint.rules import Binding, Rule

Slots = dict[str, LazyTensor]
"""A weight and its optimizer state."""


def by_name(tensors: Mapping[Key, LazyTensor]) -> dict[str, Slots]:
    named: dict[str, Slots] = defaultdict(dict)
    for key, tensor in tensors.items():
        named[key.name][key.slot] = tensor
    return dict(named)


def each_slot(sources: Sequence[Slots], make: Callable[[Sequence[LazyTensor]], LazyTensor]) -> Slots:
    if len({frozenset(slots) for slots in sources}) > 1:
        raise ValueError("only some of them have optimizer state")
    return {slot: make([slots[slot] for slots in sources]) for slot in sources[0]}


@dataclass
class Mapped:
    tensors: dict[str, Slots]
    covered: set[str] = field(default_factory=set)
    """The names that some rule made or matched."""

    def apply(self, rule: Rule) -> None:
        """Rules run in order, each on the names that the earlier ones left."""
        matches = {
            name: binding
            for pattern in rule.sources
            for name in self.tensors
            if (binding := pattern.match(name)) is not None
        }
        if rule.action != "initialise":
            for pattern in rule.sources:
                if all(pattern.match(name) is None for name in matches):
                    fix = "check it against the names that an import without --map gives"
                    raise rule.error(f"{pattern.text} matches no tensor", fix)
        taken = {name: self.tensors.pop(name) for name in matches}
        made = _concatenated(rule, taken, matches) if rule.action == "concatenate" else _each(rule, taken, matches)
        for name, slots in made:
            if name in self.tensors:
                raise rule.error(f"it makes {name}, which exists already", "drop or rename that tensor first")
            self.tensors[name] = slots
            self.covered.add(name)


def _each(rule: Rule, taken: dict[str, Slots], matches: dict[str, Binding]) -> Iterator[tuple[str, Slots]]:
    for name, slots in taken.items():
        binding, weight = matches[name], slots[WEIGHT]
        try:
            if rule.action == "rename":
                yield rule.targets[0].fill(binding), slots
            elif rule.action == "keep":
                yield name, slots
            elif rule.action == "cast":
                yield name, slots | {WEIGHT: weight.cast(rule.dtype) if is_float(weight.dtype) else weight}
            elif rule.action == "transpose":
                first, second = (_dim(weight, dim) for dim in rule.dims)
                order = list(range(len(weight.shape)))
                order[first], order[second] = second, first
                yield name, {slot: tensor.rearranged(order) for slot, tensor in slots.items()}
            elif rule.action == "split":
                yield from _split(rule, slots, binding)
        except ValueError as error:
            raise rule.error(f"{name}: {error}") from None


def _split(rule: Rule, slots: Slots, binding: Binding) -> Iterator[tuple[str, Slots]]:
    if unbound := rule.targets[0].wildcards - binding.keys():
        shape = slots[WEIGHT].shape
        for index in range(shape[_dim(slots[WEIGHT], 0)]):
            row, rest = range(index, index + 1), range(1, len(shape))
            one = {slot: tensor.narrow(0, row).rearranged(rest) for slot, tensor in slots.items()}
            yield from _split(rule, one, {**binding, min(unbound): str(index)})
        return
    dim = _dim(slots[WEIGHT], rule.dim)
    length = slots[WEIGHT].shape[dim]
    sizes = rule.sizes or [length // len(rule.targets)] * len(rule.targets)
    if sum(sizes) != length:
        raise ValueError(f"dim {dim} has length {length}, which is not the sum of {list(sizes)}")
    for target, edges in zip(rule.targets, pairwise(accumulate(sizes, initial=0)), strict=True):
        yield target.fill(binding), {slot: tensor.narrow(dim, range(*edges)) for slot, tensor in slots.items()}


def _concatenated(rule: Rule, taken: dict[str, Slots], matches: dict[str, Binding]) -> Iterator[tuple[str, Slots]]:
    (target,) = rule.targets
    stacked = min(rule.sources[0].wildcards - target.wildcards, default="")
    groups: dict[str, list[Binding]] = defaultdict(list)
    for binding in matches.values():
        groups[target.fill(binding)].append(binding)

    def joined(binding: Binding) -> Slots:
        names = [pattern.fill(binding) for pattern in rule.sources]
        if missing := [name for name in names if name not in taken]:
            raise ValueError(f"{missing[0]} is missing")
        return each_slot([taken[name] for name in names], lambda found: concatenate(found, _dim(found[0], rule.dim)))

    for name, bindings in groups.items():
        try:
            if not stacked:
                yield name, joined(bindings[0])
                continue
            rows = range(max(int(binding[stacked]) for binding in bindings) + 1)
            yield name, each_slot([joined({**bindings[0], stacked: str(row)}) for row in rows], _stack)
        except ValueError as error:
            raise rule.error(f"{name} cannot be made: {error}") from None


def _stack(tensors: Sequence[LazyTensor]) -> LazyTensor:
    return concatenate([tensor.rearranged([None, *range(len(tensor.shape))]) for tensor in tensors], 0)


def _dim(tensor: LazyTensor, dim: int) -> int:
    if not -len(tensor.shape) <= dim < len(tensor.shape):
        raise ValueError(f"the shape {list(tensor.shape)} has no dim {dim}")
    return dim % len(tensor.shape)
