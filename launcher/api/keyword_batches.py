"""Between a script's batches and `Samples`, for models that take more than tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from launcher.data import Samples
from launcher.data.dataset import Tokens, padded_samples
from launcher.data.keywords import named_row
from launcher.errors import Problem, RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.named_inputs import NamedInputs

_WHERE = "the script's batch"


def as_keyword_batch(samples: Samples, blueprint: Blueprint) -> Any:
    """What `as_keyword_samples` takes: with images a list of rows, and otherwise a dict of tensors."""
    assert samples.inputs is not None and blueprint.inputs is not None
    if blueprint.labels is None:
        return [[_as_tensors(one) for one in row] if len(row) > 1 else _as_tensors(row[0]) for row in samples.inputs]
    joined = blueprint.inputs.join([row[0] for row in samples.inputs])
    if "decoder_input_ids" not in blueprint.inputs.example:
        joined.pop("decoder_input_ids", None)
    return _as_tensors(joined)


def as_keyword_samples(
    batch: Any, blueprint: Blueprint, rows: int, seq_len: int, pack: bool, may_be_short: bool
) -> Samples:
    """`batch` is a list of rows, each as a dataset gives it; or without images, a dict of tensors with a batch dim."""
    assert blueprint.inputs is not None
    given = _split(batch, blueprint) if isinstance(batch, Mapping) else list(batch)
    if len(given) > rows or (len(given) < rows and not may_be_short):
        cause = f"it has {len(given)} rows, and this rank's slice of train.global_batch has {rows}"
        raise RequestError(Problem(_WHERE, cause, "make train.global_batch rows, and pass run.my_slice(batch)"))
    documents = [
        [named_row(f"row {index} of {_WHERE}", one, blueprint.task) for one in _documents(row, pack)]
        for index, row in enumerate(given)
    ]
    if blueprint.labels:
        real = [row for (row,) in documents]
        return Samples.of_inputs(real + [(real or [blueprint.inputs.example])[0]] * (rows - len(real)), len(real))
    for row in documents:
        if (tokens := sum(one.tokens for one in row)) > seq_len:
            raise RequestError(Problem(row[0].where, f"it has {tokens} tokens", f"raise data.seq_len from {seq_len}"))
    found = [[Tokens(one["input_ids"], one["labels"], inputs=one) for one in row] for row in documents]
    return padded_samples(found + [[]] * (rows - len(found)), seq_len, pack, {}, has_inputs=True)


def _documents(row: Any, pack: bool) -> Sequence[Any]:
    """Under `data.pack`, a row may be a list of documents."""
    return row if pack and isinstance(row, list | tuple) else [row]


def _split(batch: Mapping[str, Any], blueprint: Blueprint) -> list[dict[str, Any]]:
    if blueprint.labels is None:
        cause = "it is one dict, which does not say which images belong to which row"
        raise RequestError(Problem(_WHERE, cause, "pass a list with a dict for each row"))
    counts = {name: len(values) if np.ndim(getattr(values, "shape", values)) else 0 for name, values in batch.items()}
    if len(set(counts.values())) != 1:
        raise RequestError(Problem(_WHERE, f"its entries have these rows: {counts}", "give each the batch as dim 0"))
    return [{name: values[row] for name, values in batch.items()} for row in range(min(counts.values()))]


def _as_tensors(values: NamedInputs | dict[str, Any]) -> dict[str, Any]:
    return {name: torch.tensor(one) if isinstance(one, np.ndarray) else one for name, one in values.items()}
