"""`train.padding_free`: a microbatch of unequal rows runs as fewer, packed rows. An objective still sees the rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from launcher.attention.kernels import has_flash
from launcher.config import Config
from launcher.data import Samples
from launcher.data.arrays import Ints
from launcher.data.dataset import Tokens, padded_samples
from launcher.models.analysis.soundness import cannot_pack, masks_are_plain
from launcher.models.blueprint import Blueprint
from launcher.plugin import Plugin
from launcher.shards.layout import TokenShare
from launcher.training.batch import Batch, Origins, make_batch, trimmed_length

# Packed rows take another attention kernel, and under `train.compile` another graph. A smaller gain is not worth that.
_LEAST_SAVING = 1 / 8
# More than for padded rows, since the variable-length kernel prepares nothing for a shape.
_LENGTHS_IN_EACH_DOUBLING = 32


def longest_joined_row(config: Config, blueprint: Blueprint, plugins: Sequence[Plugin], rows_per_example: int) -> int:
    """0 unless joined rows give the same numbers. It tries the model, so call it before that is cut."""
    if not config.train.padding_free or config.data.pack or config.train.micro_batch * rows_per_example == 1:
        return 0
    if blueprint.inputs is not None or not all(plugin.takes_joined_rows for plugin in plugins):
        return 0
    # A router's balance loss and dropout's masks go by the row. Mixers would run once for each document.
    if blueprint.parts.routers or blueprint.randomness or blueprint.plan.mixers:
        return 0
    # A model may hold tables that are as long as its context.
    context = getattr(blueprint.hf_config.get_text_config(), "max_position_embeddings", None) or 0
    longest = max(config.data.seq_len, int(min(context, blueprint.fixed_rope_length)))
    return longest if masks_are_plain(blueprint) and not cannot_pack(blueprint, longest) else 0


def attends_quickly(device: torch.device, dtype: torch.dtype) -> bool:
    """Without FlashAttention, a GPU would start a kernel for each row where padded rows take one for all."""
    return device.type == "cpu" or has_flash(torch.empty(0, dtype=dtype, device=device))


def make_joined_batch(samples: Samples, share: TokenShare, device: torch.device) -> Batch:
    """As `make_batch` gives it, unless joining rows saves enough padding."""
    length = min(samples.input_ids.shape[1], trimmed_length(int(samples.lengths.max())))
    bins = _fewest_bins(samples.lengths, share.longest_joined)
    fullest = max(int(samples.lengths[rows].sum()) for rows in bins)
    joined_length = min(share.longest_joined, trimmed_length(fullest, _LENGTHS_IN_EACH_DOUBLING))
    if len(bins) * share.padded(joined_length) > (1 - _LEAST_SAVING) * len(samples.lengths) * share.padded(length):
        return make_batch(samples, share, device)

    def document(row: int) -> Tokens:
        return Tokens(samples.input_ids[row, : samples.lengths[row]], samples.labels[row, : samples.lengths[row]])

    documents = [[document(row) for row in rows if samples.lengths[row]] for rows in bins]
    joined = padded_samples(documents, joined_length, pack=True, columns={}, has_inputs=False)
    batch = make_batch(joined, share, device)
    origins = Origins(np.full((len(bins), batch.length), -1), np.zeros((len(bins), batch.length), np.int64))
    for number, rows in enumerate(bins):
        lengths = samples.lengths[rows]
        origins.rows[number, : lengths.sum()] = np.repeat(rows, lengths)
        origins.positions[number, : lengths.sum()] = np.concatenate([np.arange(each) for each in lengths])
    assert batch.whole is not None
    return replace(batch, whole=batch.whole._replace(samples=samples, length=length, joined=origins))


def _fewest_bins(lengths: Ints, limit: int) -> list[list[int]]:
    """The rows in about equally full bins of at most `limit` tokens."""
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    for count in range(max(1, -(-int(lengths.sum()) // limit)), len(lengths)):
        bins: list[list[int]] = [[] for _ in range(count)]
        totals = np.zeros(count, np.int64)
        for row in longest_first:
            emptiest = int(totals.argmin())
            bins[emptiest].append(row)
            totals[emptiest] += lengths[row]
        if totals.max() <= limit:
            return bins
    return [[row] for row in range(len(lengths))]
