"""Where a model can be cut, whatever the degrees. It is found once, before launch, and the ranks only read it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from launcher.shards.heads import Section

FIRST, LAST = "first", "last"
"""The places ahead of the layers and behind them."""
# What a checkpoint keeps of a plan, for `launch reshard`.
_IN_CHECKPOINTS = ("tensors", "layer_costs", "first_cost", "last_cost")


class Cut(TypedDict, total=False):
    """How one tensor is cut, whatever the degrees."""

    place: list[int | str]
    """Layer indices, `first` or `last`: the stages that hold it. Without a place, all do."""
    dim: int
    sections: list[Section]
    """What tensor parallelism splits along `dim`."""
    first_rank_only: bool
    """The bias of a row-split linear, which must be added once."""
    in_block: bool
    """Whole on every rank of a split block, but used on that rank's heads or width only."""
    by_sequence: bool
    """Whether sequence parallelism uses it on a rank's tokens only. Default: if it is in a layer."""
    expert: bool
    apart: bool
    """A plugin holds, sums and updates it itself."""
    buffer: bool
    frozen: bool
    fp32_under: list[str]
    """The 16-bit types, by torch's names, under which the model's class keeps it in fp32."""
    in_by_out: bool
    """For a LoRA adapter: the weight that it adapts is stored [in, out]."""


@dataclass(frozen=True)
class Heads:
    """An attention module's heads, and the names of its attributes that follow their number."""

    queries: int
    keys: int
    counts: list[str]
    widths: list[str]
    by_interface: bool
    """Whether it attends through transformers' interface, where key/value heads can be made to follow any share."""


@dataclass(frozen=True)
class HeadGroups:
    """The finest groups of a block's heads that share no slice of a weight, such as the value heads of one key head.

    Every section of every tensor that the block splits has `count` units.
    """

    count: int
    attributes: dict[str, int]
    """The numbers that follow `count`, by their path from the block's home, each with its value for one group."""


@dataclass(frozen=True)
class SplitNorm:
    """An RMS norm whose input a block splits."""

    name: str
    """From the block's home."""
    eps: float
    sections: list[Section]


@dataclass(frozen=True)
class ParallelBlock:
    """Column-parallel linear layers and the row-parallel one that they feed (https://arxiv.org/abs/1909.08053).

    It reaches from the first argument of the module `name` to the result of `end`.
    """

    name: str
    row: str
    home: str
    """The smallest module that holds both."""
    attention: str | None = None
    heads: Heads | None = None
    sections: dict[str, list[Section]] = field(default_factory=dict)
    """How the row's input, each split column's output and each per-head weight are sliced."""
    is_probed: bool = False
    """False if the probe of a block that is built just like it stands for this one too, or the user overruled it."""
    groups: HeadGroups | None = None
    """In place of `heads`, where more than the heads of one attention must stay together."""
    norms: list[SplitNorm] = field(default_factory=list)

    @property
    def is_mixer(self) -> bool:
        """Whether it is one module that needs no attention function, whose result is its row's.

        No collective lies inside its `forward`, which may hand its weights to a fused kernel, or run piece by piece.
        """
        return self.groups is not None and self.attention is None

    @property
    def end(self) -> str:
        return self.home if self.is_mixer else self.row


@dataclass(frozen=True)
class Region:
    """Where sequence parallelism splits the tokens: from the first argument of `begin` to the result of `end`."""

    begin: str
    end: str
    layers: list[str]
    modules: list[str] = field(default_factory=list)
    """The modules beside the layers that run nowhere else."""

    def in_its_layers(self, name: str) -> bool:
        return any(is_inside(name, layer) for layer in self.layers)


@dataclass(frozen=True)
class Carried:
    """A tensor that `module` makes and a later layer needs, so that a pipeline carries it over the cuts between."""

    module: str
    argument: int | str | None
    """The list or dict, among the module's arguments, in which it is left under `key`. None: it is returned."""
    key: int | str | None
    index: int | None
    """Its place in a tuple."""
    made_at: int
    """A layer's index, as is `needed_until`. What runs ahead of the layers counts as 0."""
    needed_until: int
    width: int = 0
    """Its elements for one token, or for one sample that is not text."""

    def crosses(self, cut: int) -> bool:
        """Whether it goes from the layers ahead of `cut` to those from `cut` on."""
        return self.made_at < cut <= self.needed_until


@dataclass(frozen=True)
class Mixer:
    """A module that mixes tokens in a way of its own, such as a gated delta net, Mamba or sparse attention.

    It runs on each document alone. A path leads to a tensor: an argument's place or name, and then keys into it.
    """

    name: str
    layer: str
    by_token: list[tuple[list[int | str], int]]
    """The path of each argument that has a slice for each token, the hidden state first, and the dim of the tokens."""
    remade: list[tuple[list[int | str], list[int | str]]]
    """The path of each that the model makes for a row, such as a mask, and its path among the layer's arguments."""
    results: list[tuple[list[int | str], int]]
    """As `by_token`, for what it returns. Other tensors, such as attention's weights, are dropped."""
    takes_mask: bool = False
    """Whether one of `remade` has a value for each pair of tokens."""
    is_block: bool = False
    """Whether it is one `ParallelBlock` from its input to its result, so that the results of its heads add up."""

    @property
    def is_recurrent(self) -> bool:
        """Whether it takes and returns the hidden state alone, as a recurrence does."""
        return not self.remade and len(self.by_token) == len(self.results) == 1


@dataclass(frozen=True)
class ModelPlan:
    shapes: dict[str, tuple[int, ...]]
    """The shape of every saved tensor."""
    tensors: dict[str, Cut]
    layer_costs: list[int]
    """The multiplications that a token takes in each layer, by which pipeline stages are balanced."""
    first_cost: int
    last_cost: int
    reads_tokens: bool = True
    hidden_shape: list[int] = field(default_factory=list)
    """What a layer hands on for one token, or for one sample that is not text."""
    carried: list[Carried] = field(default_factory=list)
    """What else passes between layers."""
    no_stages: str | None = None
    """Why the model cannot be cut into pipeline stages; None if it can."""
    mixers: list[Mixer] = field(default_factory=list)
    units: dict[str, list[str]] = field(default_factory=dict)
    """The modules whose tensors are gathered together, in the order in which they start to run, with those tensors."""
    blocks: list[ParallelBlock] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)
    """The stacked experts whose inner width can be split."""
    splits_vocabulary: bool = False
    region: Region | None = None
    """None if the model's layers allow no sequence parallelism."""
    spatial: list[str] = field(default_factory=list)
    """The modules whose input may be split along its last dim. The model itself has the empty name."""
    whole: dict[str, str] = field(default_factory=dict)
    """The matrices that tensor parallelism leaves whole, each with the reason."""
    overruled: dict[str, str] = field(default_factory=dict)
    """The modules that are split only because `model.plan.styles` says so, each with what speaks against it."""
    unmet_styles: dict[str, str] = field(default_factory=dict)
    """The modules that could not be given their style."""
    fingerprint: str = ""
    """Of the forward pass that it was found for."""

    @cached_property
    def unit_of(self) -> dict[str, str]:
        """The unit of each tensor that is in one."""
        return {name: unit for unit, names in self.units.items() for name in names}

    def block_of(self, mixer: Mixer) -> ParallelBlock | None:
        return next(block for block in self.blocks if block.name == mixer.name) if mixer.is_block else None

    def mixer_of(self, module: str) -> Mixer | None:
        """The mixer that the module is, or is in."""
        return next((mixer for mixer in self.mixers if is_inside(module, mixer.name)), None)

    def cuts_in(self, module: str) -> dict[str, Cut]:
        """The cuts of a module's tensors, adapters included, by their names in it."""
        inside = (name for name in self.tensors if is_inside(name, module))
        return {name.removeprefix(f"{module}."): self.tensors[name] for name in inside}

    def cuts(self) -> dict[str, Any]:
        """What a checkpoint keeps. `ModelPlan(shapes, **cuts)` is enough to lay its tensors out."""
        return {key: getattr(self, key) for key in _IN_CHECKPOINTS}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "ModelPlan":
        parsed = {
            "shapes": {name: tuple(shape) for name, shape in values["shapes"].items()},
            "blocks": [_block_from_json(block) for block in values["blocks"]],
            "carried": [Carried(**one) for one in values.get("carried", ())],
            "mixers": [_mixer_from_json(one) for one in values.get("mixers", ())],
            "region": Region(**values["region"]) if values["region"] else None,
        }
        return ModelPlan(**{**values, **parsed})


def stays_fp32(cut: Mapping[str, Any], dtype: object) -> bool:
    """Whether the tensor is kept in fp32 where the model has `dtype`, which is a torch type or its name."""
    return str(dtype).removeprefix("torch.") in cut.get("fp32_under", ())


def is_in_layers(cut: Cut) -> bool:
    return any(isinstance(place, int) for place in cut.get("place", ()))


def is_inside(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")


def parents(name: str) -> Iterator[str]:
    """The modules that hold `name`, innermost first, without the model itself."""
    while name := name.rpartition(".")[0]:
        yield name


def _block_from_json(values: dict[str, Any]) -> ParallelBlock:
    records: dict[str, Any] = {"norms": [SplitNorm(**norm) for norm in values.get("norms", ())]}
    records |= {key: kind(**values[key]) for key, kind in (("heads", Heads), ("groups", HeadGroups)) if values.get(key)}
    return ParallelBlock(**values | records)


def _mixer_from_json(values: dict[str, Any]) -> Mixer:
    pairs: dict[str, Any] = {key: [tuple(pair) for pair in values[key]] for key in ("by_token", "remade", "results")}
    return Mixer(**values | pairs)
