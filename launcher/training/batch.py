"""Samples as the tensors that one rank runs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.attention.documents import Documents
from launcher.comm.device import to_device
from launcher.data import IGNORED, Samples
from launcher.models.image_text import RowCut
from launcher.objectives.outputs import Rows
from launcher.randomness.keys import BatchKeys
from launcher.shards.layout import TokenShare

_TOKEN_ALIGNMENT = 8


class Origins(NamedTuple):
    """For the tokens that the model runs, each [rows that it runs, tokens]: where they stand in the microbatch."""

    rows: np.ndarray
    """-1 on the padding of joined rows."""
    positions: np.ndarray


class WholeRows(NamedTuple):
    """What a rank knows of a microbatch's rows on the host, for an objective that looks at more than its tokens."""

    samples: Samples
    length: int
    """Where the rows are cut, since all the rest is padding."""
    mine: np.ndarray
    """Of the tokens of a row that the model runs, the indices of this rank's."""
    labelled: np.ndarray
    """As `Batch.labelled`, but empty where no token predicts a label."""
    joined: Origins | None = None
    """None where the model runs the rows as they are."""


@dataclass(frozen=True)
class Batch:
    """A microbatch. Tensors are [rows, this rank's tokens]."""

    input_ids: Tensor
    positions: Tensor | None
    """None where the model's own count from 0 is right."""
    token_mask: Tensor
    """False on padding."""
    labelled: Tensor | None
    """The flat indices of the tokens that predict a label. If none does, just the first token, since the head must run.

    None where a row has one result.
    """
    targets: Tensor
    """What each of `labelled` predicts. Where that is None, the labels of the rows that are not empty."""
    length: int = 1
    """The tokens of a row, on all the ranks that split it."""
    documents: Documents | None = None
    """For packed rows: those of the whole rows."""
    whole: WholeRows | None = None
    inputs: dict[str, Any] | None = None
    """All of the model's arguments, where its rows are more than tokens. They are those of the whole rows."""
    cut: RowCut | None = None
    """How an image-text model's whole rows become this rank's documents and tokens, if they are not those already."""
    has_images: bool = False
    """Whether an image-text model's tower runs."""
    keys: BatchKeys | None = None
    """What exact dropout makes its masks from, in a training step."""

    @property
    def sizes(self) -> Hashable:
        """Equal for microbatches in which the model makes tensors of the same shapes, unless they have images."""
        if self.has_images:
            return None
        return self.input_ids.shape, self.length, *(getattr(one, "shape", None) for one in (self.inputs or {}).values())

    def origins(self, tokens: np.ndarray) -> Origins:
        """Of the tokens with these indices in each row that the model runs."""
        if self.whole is not None and self.whole.joined is not None:
            return Origins(*(array[:, tokens] for array in self.whole.joined))
        return Origins(*np.broadcast_arrays(np.arange(len(self.token_mask))[:, None], tokens))

    def model_inputs(self) -> dict[str, Any]:
        if self.inputs is not None:
            return dict(self.inputs)
        # Padding is on the right, where causal attention never looks, so there is no mask.
        positions = {} if self.positions is None else {"position_ids": self.positions}
        return {"input_ids": self.input_ids, "use_cache": False, **positions}


def real_rows(samples: Samples, rows_per_example: int) -> np.ndarray:
    """The indices of the rows that hold examples. A validation set's last batch is filled up with empty ones."""
    is_real = (samples.lengths > 0).reshape(-1, rows_per_example).any(axis=1)
    return np.flatnonzero(is_real.repeat(rows_per_example))


def objective_rows(samples: Samples, to_tensor: Callable[[np.ndarray], Tensor], length: int | None = None) -> Rows:
    """The samples as an objective is shown them, cut to `length` tokens."""
    arrays = {"input_ids": samples.input_ids, "labels": samples.labels, "loss_mask": samples.labels != IGNORED}
    if not samples.is_text:
        return Rows(arrays, to_tensor)
    arrays["loss_mask"][:, 0] = False
    arrays["attention_mask"] = np.arange(samples.input_ids.shape[1]) < samples.lengths[:, None]
    arrays |= samples.columns
    return Rows({name: array[:, :length] if array.ndim > 1 else array for name, array in arrays.items()}, to_tensor)


def document_lengths(samples: Samples) -> np.ndarray:
    """Without the padding."""
    if samples.positions is None:
        return samples.lengths
    positions = samples.positions[np.arange(samples.positions.shape[1]) < samples.lengths[:, None]]
    return np.diff(np.flatnonzero(positions == 0), append=len(positions))


def trimmed_length(longest: int, in_each_doubling: int = 8) -> int:
    """Rounded up to one of a few lengths, since kernels and allocators prepare for each shape."""
    step = max(_TOKEN_ALIGNMENT, 2 ** longest.bit_length() // (2 * in_each_doubling))
    return -(-max(1, longest) // step) * step


def make_batch(samples: Samples, share: TokenShare, device: torch.device) -> Batch:
    """Of rows that are read from left to right. `keyword_batch.make_keyword_batch` adds their images."""
    rows, length = samples.input_ids.shape
    if share.trims:
        length = min(length, trimmed_length(int(samples.lengths.max())))
    padded = share.padded(length)
    mine = slice(None) if share.select is None else share.select(padded)

    def local(array: np.ndarray, fill: int) -> np.ndarray:
        array = array[:, :length]
        return np.pad(array, ((0, 0), (0, padded - array.shape[1])), constant_values=fill)[:, mine]

    counting = np.broadcast_to(np.arange(length), (rows, length))
    positions, documents = None, None
    if samples.positions is not None:
        starts = [np.flatnonzero(row[:length] == 0).tolist() for row in samples.positions]
        positions, documents = samples.positions, Documents.of(starts, padded, device)
    elif share.select is not None or padded != length:
        positions = counting
    targets = local(samples.labels[:, 1:], IGNORED).flatten()
    labelled = np.flatnonzero(targets != IGNORED)
    return Batch(
        input_ids=to_device(local(samples.input_ids, 0), device),
        # Padding takes position 0: a learned table may have no row past the sequence.
        positions=None if positions is None else to_device(local(positions, 0), device),
        token_mask=to_device(local(counting < samples.lengths[:, None], False), device),
        labelled=to_device(labelled if len(labelled) else np.zeros(1, np.int64), device),
        targets=to_device(targets[labelled], device),
        length=padded,
        documents=documents,
        whole=WholeRows(samples, length, np.arange(padded)[mine], labelled),
    )
