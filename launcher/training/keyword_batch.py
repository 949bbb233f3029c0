"""Microbatches of rows that are a model's keyword arguments."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from launcher.comm.device import to_device
from launcher.data import IGNORED, Samples
from launcher.models.blueprint import Blueprint
from launcher.shards.layout import TokenShare
from launcher.training.batch import Batch, make_batch


def make_keyword_batch(
    samples: Samples, blueprint: Blueprint, share: TokenShare, device: torch.device, dtype: torch.dtype
) -> Batch:
    inputs = blueprint.inputs
    assert inputs is not None and samples.inputs is not None

    def to_tensor(array: np.ndarray) -> Tensor:
        tensor = to_device(array, device)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    for row in samples.inputs:
        for document in row:
            inputs.check(document)
    if blueprint.labels is None:
        batch = make_batch(samples, share, device)
        rows = [row if length else [] for row, length in zip(samples.inputs, samples.lengths, strict=True)]
        joined = inputs.join_with_images(rows, batch.length, blueprint.needs_padding_mask)
        return replace(batch, inputs=inputs.arguments(joined, to_tensor))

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
    arguments = inputs.arguments(joined, to_tensor)
    ids = arguments.get("input_ids", token_mask)
    return Batch(ids, None, token_mask, labelled, to_device(labels, device), length, inputs=arguments)
