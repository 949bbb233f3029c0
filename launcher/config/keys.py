"""The schema as a flat table of dotted keys, and the nearest key to a wrong one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from launcher.config.schema import Config
from launcher.config.schema.nccl import NCCL_GROUPS, PADDLE_SPELLINGS
from launcher.errors import Problem

# What other trainers call our keys.
_OTHER_NAMES = {
    "parallel.mp": ("tp", "tp_size", "tp_degree", "tensor_parallel", "tensor_parallel_size", "mp_degree"),
    "parallel.dp": ("ddp", "dp_size", "data_parallel", "dp_degree", "dp_replicate"),
    "parallel.pp": ("pp_size", "pipeline_parallel", "pipeline_parallel_size", "pp_degree"),
    "parallel.sharding": ("fsdp", "zero", "dp_shard", "sharding_degree"),
    "parallel.sharding_stage": ("zero_stage", "stage"),
    "parallel.sequence_parallel": ("sp",),
    "parallel.sep": ("ulysses", "sep_degree"),
    "parallel.cp": ("context_parallel", "cp_degree"),
    "parallel.ep": ("expert_parallel", "ep_degree"),
    "optim.lr": ("learning_rate",),
    "train.steps": ("max_steps", "num_steps"),
    "train.epochs": ("num_train_epochs", "num_epochs", "max_epochs"),
    "data.validation_fraction": ("test_size", "val_set_size"),
    "checkpoint.keep_best": ("load_best_model_at_end",),
    "train.global_batch": ("batch_size", "batch", "gradient_accumulation_steps"),
    "train.clip_norm": ("max_grad_norm", "grad_clip"),
    "train.precision": ("dtype", "bf16", "fp16"),
    "train.recompute": ("gradient_checkpointing", "activation_checkpointing"),
    "cluster.ranks_per_node": ("nproc_per_node", "gpus", "devices"),
    "cluster.nodes": ("nnodes",),
    "run.dir": ("output_dir",),
}


@dataclass(frozen=True)
class SchemaKey:
    """A leaf of the schema."""

    name: str
    section: type
    field: Field[Any]
    types: tuple[Any, ...]

    @property
    def default(self) -> Any:
        return self.field.default if self.field.default_factory is MISSING else self.field.default_factory()

    @property
    def is_text(self) -> bool:
        return set(self.types) - {NoneType} == {str}

    @property
    def is_free(self) -> bool:
        """Whether the keys below it belong to someone else, as those of `model.config` do."""
        return get_origin(self.types[0]) is dict


@cache
def schema_keys() -> dict[str, SchemaKey]:
    return {key.name: key for key in _leaves(Config, "")}


def _leaves(section: type, prefix: str) -> Iterator[SchemaKey]:
    hints = get_type_hints(section)
    for field in fields(section):
        name, hint = prefix + field.name, hints[field.name]
        if isinstance(hint, type) and is_dataclass(hint):
            yield from _leaves(hint, f"{name}.")
        elif "keys" in field.metadata:
            for entry in field.metadata["keys"]:
                yield from _leaves(get_args(hint)[1], f"{name}.{entry}.")
        else:
            yield SchemaKey(name, section, field, get_args(hint) if isinstance(hint, UnionType) else (hint,))


def canonical(name: str) -> str:
    """Our spelling of a key that may be in PaddlePaddle's."""
    section, _, leaf = name.rpartition(".")
    return f"{section}.{PADDLE_SPELLINGS.get(leaf, leaf)}" if section.startswith("nccl.") else name


def children(section: str) -> list[str]:
    """The names directly under a section; under "", the sections."""
    prefix = f"{section}." if section else ""
    below = (name.removeprefix(prefix) for name in schema_keys() if name.startswith(prefix))
    return list(dict.fromkeys(name.partition(".")[0] for name in below))


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {name.lower(): name for name in known}
    return next((by_lower[match] for match in get_close_matches(word.lower(), by_lower, 1, cutoff)), None)


def choose_from(word: str, known: Sequence[str]) -> str:
    """The fix for a `word` that is not among `known`."""
    guess = nearest(word, known)
    return (f"did you mean {guess}? " if guess else "") + f"choose from {', '.join(known)}"


def unknown_key(name: str) -> Problem:
    if guess := _guess(name):
        return Problem(name, "no such key", f"did you mean {guess}?")
    section = name
    while section and not children(section):
        section = section.rpartition(".")[0]
    fix = f"{section or 'the config'} has {', '.join(children(section))}"
    if section == "model":
        fix += f"; a value of the model's own config is set with model.config.{name.removeprefix('model.')}"
    return Problem(name, "no such key", fix)


def _guess(name: str) -> str | None:
    section, _, leaf = name.rpartition(".")
    if name.startswith("nccl."):
        return _guess_nccl(*name.split(".")[1:][:2])
    plain = [key for key in schema_keys() if not key.startswith("nccl.")]
    if meant := next((key for key, others in _OTHER_NAMES.items() if leaf in others), None):
        return meant
    if not section and (meant := nearest(name, children(""), 0.7)):
        return meant
    if same_leaf := [key for key in plain if key.endswith(f".{leaf}")]:
        return nearest(name, same_leaf, 0)
    if children(section) and section:
        meant = nearest(leaf, children(section))
        return meant and f"{section}.{meant}"
    return nearest(name, plain, 0.75)


def _guess_nccl(group: str, setting: str | None = None) -> str | None:
    settings = [*children("nccl.default"), *PADDLE_SPELLINGS]
    if setting is None and group in settings:
        return f"nccl.default.{group}"
    kind = "mp" if group == "tp" else nearest(group, NCCL_GROUPS)
    meant = nearest(setting or "", settings)
    return f"nccl.{kind}.{meant}" if kind and meant and (kind, meant) != (group, setting) else None
