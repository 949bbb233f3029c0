"""Microbatches of rows that are a model's keyword arguments."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.comm.device import to_device
from launcher.data import IGNORED, Samples
from launcher.models.blueprint import Blueprint
from launcher.models.image_text import RowCut
from launcher.models.named_inputs import NamedInputs
from launcher.shards.layout import TokenShare
from launcher.training.batch import Batch, make_batch


def make_keyword_batch(
    samples: Samples, blueprint: Blueprint, share: TokenShare, device: torch.device, dtype: torch.dtype
) -> Batch:
    inputs = blueprint.inputs
    assert inputs is not None and samples.inputs is not None

    inputs.check_all([document for row in samples.inputs for document in row])
    if blueprint.labels is None:
        return _with_images(make_batch(samples, share, device), share, blueprint, dtype)

    joined = inputs.join([row[0] for row in samples.inputs])
    # Only a validation set's last rows are empty.
    labels, labelled = joined["labels"][: np.count_nonzero(samples.lengths)], None
    if blueprint.labels.by_token:
        indices = np.flatnonzero(labels != IGNORED)
        labels, labelled = labels.flatten()[indices], to_device(indices if len(indices) else np.zeros(1, int), device)
    if blueprint.labels.is_a_class:
        labels = labels.astype(np.int64)
    length = int(samples.lengths.max(initial=1)) if "input_ids" not in joined else joined["input_ids"].shape[-1]
    token_mask = to_device(np.arange(length) < samples.lengths[:, None], device)
    arguments = inputs.arguments(joined, partial(_to_tensor, device, dtype))
    ids = arguments.get("input_ids", token_mask)
    return Batch(ids, None, token_mask, labelled, to_device(labels, device), length, inputs=arguments)


def inputs_by_document(batch: Batch, blueprint: Blueprint, dtype: torch.dtype) -> list[dict[str, Any]]:
    """An image-text model's arguments for each document alone; or, where each row is one, for all rows together."""
    rows = _documents(batch)
    if batch.documents is None:
        return [_arguments(rows, batch.length, batch, blueprint, dtype, masked=blueprint.needs_padding_mask)]
    bounds, found = batch.documents.host_bounds.tolist(), []
    for start, stop in pairwise(bounds):
        # After a row's last document comes its padding.
        row = rows[start // batch.length]
        found.append(_arguments([row[:1]], stop - start, batch, blueprint, dtype, masked=blueprint.needs_padding_mask))
        del row[:1]
    return found


def _with_images(batch: Batch, share: TokenShare, blueprint: Blueprint, dtype: torch.dtype) -> Batch:
    assert batch.whole is not None
    rows, device = _documents(batch), batch.input_ids.device
    positions, cut = batch.whole.samples.positions, None
    if positions is not None or share.select is not None:
        if positions is None:
            positions = np.tile(np.arange(batch.whole.length), (len(rows), 1))
        positions = np.pad(positions[:, : batch.whole.length], ((0, 0), (0, batch.length - batch.whole.length)))
        cut = RowCut(to_device(positions, device), to_device(batch.whole.mine, device) if share.select else None)
    # Where rows are cut, attention has no use for the model's masks.
    arguments = _arguments(rows, batch.length, batch, blueprint, dtype, masked=blueprint.needs_padding_mask and not cut)
    return replace(batch, inputs=arguments, cut=cut, has_images=any(one.has_images for row in rows for one in row))


def _documents(batch: Batch) -> list[list[NamedInputs]]:
    """Those of each row. A row that only fills the batch has none."""
    assert batch.whole is not None
    samples = batch.whole.samples
    assert samples.inputs is not None
    return [list(row) if length else [] for row, length in zip(samples.inputs, samples.lengths, strict=True)]


def _arguments(
    rows: list[list[NamedInputs]], length: int, batch: Batch, blueprint: Blueprint, dtype: torch.dtype, masked: bool
) -> dict[str, Any]:
    assert blueprint.inputs is not None
    joined = blueprint.inputs.join_with_images(rows, length, masked)
    return blueprint.inputs.arguments(joined, partial(_to_tensor, batch.input_ids.device, dtype))


def _to_tensor(device: torch.device, dtype: torch.dtype, array: np.ndarray) -> Tensor:
    tensor = to_device(array, device)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
