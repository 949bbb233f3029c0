"""The forward pass of a table: fetch the row of each distinct id, and run torch's own lookup on those rows."""

from functools import partial

import torch
from torch import Tensor, nn

from launcher import Job, Problem
from launcher.toolkit import RequestError, RunError

from .checks import counts_clicks
from .cuts import takes_any_ids
from .rows import TableRows
from .settings import KEY


class TableLookup:
    """Its backward pass has no collective. It only hands the gradient over, to be sent once at the end of the step."""

    def __init__(self, job: Job, table: str, module: nn.Embedding | nn.EmbeddingBag) -> None:
        self._job, self._table, self._module = job, table, module
        self._any_ids, self._counts_clicks = takes_any_ids(job.layout.plan, table), counts_clicks(job.blueprint, table)
        self._is_trained = f"{table}.weight" not in job.blueprint.frozen
        self.rows: TableRows | None = None
        """None in `launch plan`, which runs the model without an engine and without weights."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if input.is_floating_point():
            raise RunError(f"{self._table} is given its ids as {input.dtype}, which merges large ones; give integers")
        module, given = self._module, input.long().flatten()
        if module.padding_idx is None:
            (ids, places), padding = given.unique(return_inverse=True), None
        else:
            ids, places = nn.functional.pad(given, (0, 1), value=module.padding_idx).unique(return_inverse=True)
            places, padding = places[:-1], int(places[-1])
        self._check_range(ids)
        # The rows are fp32 from here on, so that the gradient of an id that comes often is summed in fp32.
        rows = torch.zeros(len(ids), module.embedding_dim) if self.rows is None else self.rows.fetch(ids).float()
        rows.requires_grad_(self._is_trained and torch.is_grad_enabled())
        places = places.view(input.shape)
        if isinstance(module, nn.Embedding):
            output = nn.functional.embedding(places, rows, padding)
        else:
            offsets = None if offsets is None else offsets.long()
            output = nn.functional.embedding_bag(
                places,
                rows,
                offsets,
                mode=module.mode,
                per_sample_weights=None if per_sample_weights is None else per_sample_weights.float(),
                include_last_offset=module.include_last_offset,
                padding_idx=padding,
            )
        if rows.requires_grad:
            counts = self._counts(len(ids), places, offsets, len(output), padding) if self._any_ids else None
            # Of a layer's first pass and its recomputation, only one gets a gradient. So nothing is counted twice.
            rows.register_post_accumulate_grad_hook(partial(self._hand_over, ids, counts))
        return output.to(self._job.dtype)

    def _hand_over(self, ids: Tensor, counts: Tensor | None, rows: Tensor) -> None:
        grad, rows.grad = rows.grad, None
        if self.rows is not None and grad is not None:
            self.rows.add_term(ids, grad if counts is None else torch.cat([grad, counts], dim=1))

    def _check_range(self, ids: Tensor) -> None:
        """`ids` ascend."""
        rows = self._module.num_embeddings
        if self._any_ids or not len(ids):
            return
        for value in torch.stack([ids[0], ids[-1]]).tolist():
            if not 0 <= value < rows:
                cause = f"{self._table} is given the id {value}, and has {rows:,} rows"
                fix = f"number the ids from 0, or let it take any 64-bit ids with {KEY}.any_ids=[{self._table}]"
                raise RequestError(Problem("data", cause, fix))

    def _counts(self, distinct: int, places: Tensor, offsets: Tensor | None, bags: int, padding: int | None) -> Tensor:
        """[distinct ids, 2]: the shows of each, and those in a sample whose label is above 0."""
        seen = torch.ones(places.numel(), 2, device=places.device)
        seen[:, 1] = self._clicked(places, offsets, bags) if self._counts_clicks and bags else 0
        counts = seen.new_zeros(distinct, 2).index_add_(0, places.flatten(), seen)
        if padding is not None:
            counts[padding] = 0
        return counts

    def _clicked(self, places: Tensor, offsets: Tensor | None, bags: int) -> Tensor:
        clicked = self._job.task.batch.targets.flatten() > 0
        if bags != len(clicked):
            raise RunError(
                f"{self._table} is given {bags} rows of ids for {len(clicked)} samples, so it cannot tell whose clicks "
                "to count. Give it ids with the batch on dim 0, or one bag for each sample."
            )
        if offsets is None:
            return clicked.repeat_interleave(places.numel() // bags)
        return clicked[torch.bucketize(torch.arange(len(places), device=places.device), offsets[1:bags], right=True)]
