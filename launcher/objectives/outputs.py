"""What an objective is shown: some rows, and what the model makes of them. Neither shows a layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn


class Rows:
    """Named tensors for some whole rows. Those with a value a token are [rows, tokens], padded on the right.

    It has `input_ids`, `labels`, `attention_mask` (false on padding), `loss_mask` (true on the tokens that are
    predicted and have a label), and the objective's `columns`.
    """

    def __init__(self, arrays: dict[str, np.ndarray], to_tensor: Callable[[np.ndarray], Tensor]) -> None:
        # Only what the objective reads is copied to the device.
        self._arrays, self._to_tensor = arrays, to_tensor
        self._tensors: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self._arrays["input_ids"])

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._arrays:
            raise KeyError(f"the batch has no {name!r}, only {', '.join(self._arrays)}: name it in `columns`")
        if name not in self._tensors:
            self._tensors[name] = self._to_tensor(np.ascontiguousarray(self._arrays[name]))
        return self._tensors[name]


class Vocabulary:
    """Sums over all words, from the logits [tokens, words] that a rank has. Here it has them all."""

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.float().log_softmax(dim=-1)

    def total(self, values: Tensor) -> Tensor:
        """[tokens, words] -> [tokens]"""
        return values.sum(dim=-1)

    def logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[tokens]: that of each target."""
        return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    def whole(self, logits: Tensor) -> Tensor:
        """With all words."""
        return logits

    def own_part(self, logits: Tensor) -> Tensor:
        """From all words to this rank's."""
        return logits


@dataclass
class LogitsChunk:
    """The logits that predict some labelled tokens. A rank may have only some words, so sum with `vocabulary`."""

    logits: Tensor
    targets: Tensor
    vocabulary: Vocabulary
    cross_entropy: Callable[[Tensor, Tensor], Tensor]
    """The summed loss of `logits` and `targets`: cross-entropy, or `loss._target_`."""
    teacher_logits: Tensor | None = None


class Outputs(ABC):
    """The model runs when one of the first three methods is called. An objective calls one of them, once."""

    def __init__(self) -> None:
        self.logged: dict[str, Tensor] = {}

    @abstractmethod
    def token_logprobs(self) -> Tensor:
        """[rows, tokens] in fp32: each token's, given those before it. 0 where `loss_mask` is false."""

    @abstractmethod
    def last_logits(self) -> Tensor:
        """[rows, outputs] in fp32: what the head makes of each row's last token."""

    @abstractmethod
    def token_loss(self, loss: Callable[[LogitsChunk], Tensor]) -> Tensor:
        """The sum of `loss` over all chunks. It must be the objective's result as it is.

        Each chunk's backward pass can then run at once, so no logits are made twice.
        """

    def sequence_sum(self, values: Tensor) -> Tensor:
        """[rows, tokens] -> [rows]"""
        return values.sum(dim=1)

    def log(self, name: str, values: Tensor) -> None:
        """Add the sum of `values` to one of the objective's `metrics`."""
        self.logged[name] = self.logged.get(name, 0) + values.detach().sum(dtype=torch.float64)
