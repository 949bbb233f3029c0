"""The model's outputs on one rank, which has only some of the words and some of each row's tokens.

What an objective gets by row is put together on all the ranks that split the row. They then compute the same loss, and
each takes the gradient of its own tokens from it. So any function of a row's values comes out right.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from launcher.comm.device import to_device
from launcher.comm.regions import reduce_from_region
from launcher.compat.torch import version_of
from launcher.errors import RunError
from launcher.objectives.outputs import LogitsChunk, Outputs, Rows
from launcher.training.batch import WholeRows, objective_rows, real_rows

if TYPE_CHECKING:
    from launcher.training.task import Task


class HeadInput(NamedTuple):
    hidden: Tensor
    """[tokens, width]; or the logits, where the head has run already."""
    head: Callable[[Tensor, slice], Tensor] | None = None
    """From a run of `hidden`, and where that lies, to its logits."""

    def logits(self, hidden: Tensor, span: slice) -> Tensor:
        return hidden if self.head is None else self.head(hidden, span)


class RankOutputs(Outputs):
    """Of the task's running microbatch."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._task, self._batch, self._objective = task, task.batch, task.objective
        self._has_run = self._in_chunk = False
        self._token_loss: Tensor | None = None
        self._is_first = not any(group.rank() for group in task.sequence_groups)
        self._to_device = partial(to_device, device=task.device)

    def weighted_loss(self) -> Tensor:
        """What the backward pass starts from. The loss itself is logged."""
        whole = self._batch.whole
        if whole is None:
            return self._objective.loss(self, Rows({}, self._to_device))
        self._real = real_rows(whole.samples, self._objective.rows_per_example)
        if not len(self._real):
            return self._nothing(self.head_input(self._batch.labelled))
        loss = self._objective.loss(self, objective_rows(whole.samples.rows(self._real), self._to_device, whole.length))
        name = type(self._objective).__name__
        if not self._has_run or not isinstance(loss, Tensor) or loss.ndim:
            raise RunError(f"{name}.loss must return one number, as a tensor that is made from `outputs`")
        if undeclared := self.logged.keys() - {"loss", *self._objective.metrics}:
            raise RunError(f"{name} logs {min(undeclared)!r}, which is not among its `metrics`")
        if self._token_loss is None:
            self.log("loss", loss)
            return loss.float() * self._task.token_weight
        if loss is not self._token_loss or version_of(loss) > 0:
            raise RunError(f"{name}.loss must return the result of token_loss as it is; or use token_logprobs")
        return loss

    def log(self, name: str, values: Tensor) -> None:
        # A chunk is this rank's own. All else is computed alike by all the ranks that split the rows.
        super().log(name, values if self._in_chunk or self._is_first else torch.zeros_like(values))

    def head_input(self, tokens: Tensor | None) -> HeadInput:
        if self._has_run:
            raise RunError(f"{type(self._objective).__name__}.loss runs the model twice: keep the first call's result")
        self._has_run = True
        return self._task.run_model(tokens)

    def token_logprobs(self) -> Tensor:
        whole, targets, vocabulary = self._whole, self._batch.targets, self._task.vocabulary
        given = self.head_input(self._batch.labelled)

        def logprobs(hidden: Tensor, span: slice) -> Tensor:
            return vocabulary.logprobs(given.logits(hidden, span), targets[span])

        spans = self._chunks(given)
        if not len(targets):
            values = given.logits(given.hidden, slice(None)).float().sum(dim=1)[:0]
        elif len(spans) == 1:
            values = logprobs(given.hidden, spans[0])
        else:
            # The backward pass makes each chunk's logits again, so that full logits never exist.
            parts = zip(given.hidden.split(spans[0].stop), spans, strict=True)
            values = torch.cat([checkpoint(logprobs, *part, use_reentrant=False) for part in parts])
        rows, positions = (array.flat[whole.labelled] for array in self._batch.origins(whole.mine))
        # A token's logits predict the next one.
        places = rows * whole.length + positions + 1
        return self._of_whole_rows(values, places, whole.length)

    def last_logits(self) -> Tensor:
        whole = self._whole
        origins = self._batch.origins(whole.mine)
        tokens = np.flatnonzero((origins.rows >= 0) & (origins.positions == whole.samples.lengths[origins.rows] - 1))
        rows = origins.rows.flat[tokens]
        # A rank that has no row's last token runs the head on its first, since other ranks wait in the head.
        given = self.head_input(self._to_device(tokens if len(tokens) else np.zeros(1, np.int64)))
        logits = self._task.vocabulary.whole(given.logits(given.hidden, slice(None))).float()
        return self._of_whole_rows(logits[: len(rows)], rows, 1).squeeze(1)

    def token_loss(self, loss: Callable[[LogitsChunk], Tensor]) -> Tensor:
        task, batch = self._task, self._batch
        given = self.head_input(batch.labelled)

        def weighted(hidden: Tensor, span: slice) -> Tensor:
            teacher = task.teacher_logits(batch, span) if task.teacher_logits else None
            logits, self._in_chunk = given.logits(hidden, span), True
            total = loss(LogitsChunk(logits, batch.targets[span], task.vocabulary, task.cross_entropy, teacher))
            self.log("loss", total)
            self._in_chunk = False
            return total * task.token_weight

        spans = self._chunks(given)
        if not len(batch.targets):
            self._token_loss = self._nothing(given)
        elif len(spans) == 1:
            self._token_loss = weighted(given.hidden, spans[0])
        else:
            grads: list[Any] = []
            for span in spans:
                part = given.hidden.detach()[span].requires_grad_()
                if (total := weighted(part, span)).requires_grad:
                    total.backward()
                    grads.append(part.grad)
            zero = given.hidden.new_zeros((), dtype=torch.float32)
            self._token_loss = _WithGradient.apply(given.hidden, torch.cat(grads)) if grads else zero
        assert self._token_loss is not None
        return self._token_loss

    @property
    def _whole(self) -> WholeRows:
        assert self._batch.whole is not None
        return self._batch.whole

    def _chunks(self, given: HeadInput) -> list[slice]:
        tokens = len(self._batch.targets)
        count = -(-tokens * self._task.local_vocab // self._task.chunk_logits)
        if given.head is None or count <= 1:
            return [slice(None)]
        size = -(-tokens // count)
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def _nothing(self, given: HeadInput) -> Tensor:
        """With nothing to predict, the backward pass must still run: other ranks wait in it."""
        return given.logits(given.hidden, slice(None)).float().sum() * 0

    def _of_whole_rows(self, values: Tensor, places: np.ndarray, length: int) -> Tensor:
        """[this rank's values, ...] -> [real rows, length, ...], from all the ranks that split the rows."""
        rows = len(self._whole.samples.lengths)
        table = values.new_zeros(rows * length, *values.shape[1:]).index_copy(0, self._to_device(places), values)
        for group in self._task.sequence_groups:
            table = reduce_from_region(table, group)
        table = table.unflatten(0, (rows, length))
        return table if len(self._real) == rows else table.index_select(0, self._to_device(self._real))


class _WithGradient(torch.autograd.Function):
    """Zero, with a gradient that is known already."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> Any:
        return ctx.saved_tensors[0], None
