"""Samples as the tensors that one rank runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.data import IGNORED, Samples


@dataclass(frozen=True)
class TokenShare:
    """Which tokens of a sequence a rank runs. Sequences are first padded to a multiple of `multiple`."""

    multiple: int = 1
    select: Callable[[int], np.ndarray] | None = None
    """From the padded length to the indices of this rank's tokens. None: all of them."""

    def padded(self, length: int) -> int:
        return -(-length // self.multiple) * self.multiple


@dataclass(frozen=True)
class Batch:
    """Tensors are [rows, this rank's tokens]."""

    input_ids: Tensor
    targets: Tensor
    """The token that each one predicts, or `IGNORED`."""
    positions: Tensor | None
    """None where the model's own count from 0 is right."""
    real: Tensor
    """False on padding."""
    document_starts: list[list[int]] | None
    """For packed rows: where each document starts in the whole sequence."""

    def model_inputs(self) -> dict[str, Any]:
        # Padding is on the right, where causal attention never looks, so there is no mask.
        positions = {} if self.positions is None else {"position_ids": self.positions}
        return {"input_ids": self.input_ids, "use_cache": False, **positions}

    def split(self, rows: int) -> list["Batch"]:
        return [
            Batch(*(None if value is None else value[start : start + rows] for value in vars(self).values()))  # type: ignore[arg-type]
            for start in range(0, len(self.input_ids), rows)
        ]


def make_batch(samples: Samples, share: TokenShare, device: torch.device) -> Batch:
    if samples.input_ids.dtype.kind == "f":  # Not tokens: inputs and targets stay as they are.
        inputs, targets = (torch.from_numpy(array).to(device) for array in (samples.input_ids, samples.labels))
        return Batch(inputs, targets, None, torch.from_numpy(samples.lengths[:, None] > 0).to(device), None)
    rows, length = samples.input_ids.shape
    padded = share.padded(length)
    mine = slice(None) if share.select is None else share.select(padded)

    def local(array: np.ndarray, fill: int) -> Tensor:
        whole = np.pad(array, ((0, 0), (0, padded - array.shape[1])), constant_values=fill)
        tensor = torch.from_numpy(np.ascontiguousarray(whole[:, mine]))
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    counting = np.broadcast_to(np.arange(length), (rows, length))
    packed = samples.positions
    plain = packed is None and share.select is None and padded == length
    return Batch(
        input_ids=local(samples.input_ids, 0),
        targets=local(samples.labels[:, 1:], IGNORED),
        # Padding takes position 0: a learned table may have no row past the sequence.
        positions=None if plain else local(counting if packed is None else packed, 0),
        real=local(counting < samples.lengths[:, None], False),
        document_starts=None if packed is None else [np.flatnonzero(row == 0).tolist() for row in packed],
    )
