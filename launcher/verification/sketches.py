"""A few numbers for each token of each module's output and of its gradient, by which two runs of a step are compared.

They are random projections, which keep distances: the relative error of many such is that of the full tensors.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from launcher.shards.model_plan import is_inside
from launcher.training.trainer import Trainer
from launcher.verification.recording import comparable_modules

TERM, OUTPUT, GRADIENT = "term", "output", "gradient"
"""What is sketched. A term is a rank's own part of an output that is then summed over ranks."""
_WIDTH = 4
# An error is taken over so many tokens at a time, so that a few wrong ones show among millions.
_BLOCK_TOKENS = 1024
_ROW_STRIDE = 2**32


class Sketch(NamedTuple):
    places: np.ndarray
    """[tokens]. Equal in two runs where the values should be."""
    values: np.ndarray
    """[tokens, _WIDTH]"""


class Sketcher:
    """Watches a rank's modules. They stay on the device until `take`, so the step waits for the host no more often."""

    def __init__(self, trainer: Trainer, same_layout: bool) -> None:
        """On one layout, a rank is compared with itself, so any module will do. Otherwise only hidden states are."""
        self._trainer, self._same_layout = trainer, same_layout
        self._seen: dict[tuple[str, str], list[tuple[np.ndarray, Tensor | None, Tensor]]] = defaultdict(list)
        self._batches: list[Any] = []
        self._done: set[tuple[str, int]] = set()
        self.modules = self._choose_modules()
        rows = {block.row for block in trainer.blueprint.plan.blocks} if same_layout else set()
        for name, module in self.modules.items():
            module.register_forward_hook(partial(self._after, name, OUTPUT))
            if name in rows:  # Ahead of the sum, which would give every rank one rank's fault.
                module.register_forward_hook(partial(self._after, name, TERM), prepend=True)

    def _choose_modules(self) -> dict[str, nn.Module]:
        job, blueprint = self._trainer.job, self._trainer.blueprint
        present, parts = dict(job.model.named_modules()), blueprint.parts
        ends = (*parts.before, *parts.layers, *parts.after)
        # These only stand in for the modules of other stages.
        absent = [name for name in ends if name not in present or not job.parameter_names([present[name]])]
        # A hook inside a compiled layer would break its graph, and so change the kernels that are on trial.
        closed = parts.layers if job.config.train.compile else ()
        return {
            name: present[name]
            for name in (blueprint.trace.returned if self._same_layout else comparable_modules(blueprint))
            if name
            and name in present
            and not any(is_inside(name, one) or is_inside(one, name) for one in absent)
            and not any(name != layer and is_inside(name, layer) for layer in closed)
        }

    def _after(self, name: str, kind: str, module: nn.Module, args: Any, result: Any) -> None:
        output = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(output, Tensor) or not output.is_floating_point() or not output.ndim or not output.numel():
            return
        if keep := self._keeper(name, output):
            keep(kind, output)
            if kind == OUTPUT and output.requires_grad:
                output.register_hook(partial(keep, GRADIENT))

    def _keeper(self, name: str, output: Tensor) -> Callable[[str, Tensor | None], None] | None:
        places, mask = self._tokens_of(output)
        if not self._same_layout:
            call = name, self._microbatch()
            if mask is None or call in self._done:  # The second call is a recomputation.
                return None
            self._done.add(call)

        def keep(kind: str, values: Tensor | None) -> None:
            if values is not None:
                flat = values.detach().reshape(-1, values.shape[-1]).float()
                self._seen[name, kind].append((places, mask, flat @ _projection(flat.shape[1], flat.device)))

        return keep

    def _microbatch(self) -> int:
        batch = self._trainer.job.task.batch
        if not any(batch is seen for seen in self._batches):
            self._batches.append(batch)
        return next(index for index, seen in enumerate(self._batches) if seen is batch)

    def _tokens_of(self, output: Tensor) -> tuple[np.ndarray, Tensor | None]:
        """If it has a vector for each token: the place of each in the global batch, and which are not padding."""
        trainer, job = self._trainer, self._trainer.job
        batch, groups = job.task.batch, trainer.groups
        mask = batch.token_mask
        tokens = job.tokens.select(batch.length) if job.tokens.select else np.arange(batch.length)
        if output.shape[:-1] != mask.shape:
            for axis in job.tokens.between_blocks:
                parts, at = groups.degrees.size(axis), groups.at[axis]
                tokens, mask = np.array_split(tokens, parts)[at], mask.tensor_split(parts, dim=1)[at]
        if output.shape[:-1] != mask.shape:
            return tokens, None
        rows, positions = batch.origins(tokens)
        return (trainer.microbatch_rows(self._microbatch())[rows] * _ROW_STRIDE + positions).flatten(), mask.flatten()

    def take(self) -> dict[tuple[str, str], Sketch]:
        sketches = {}
        for key, calls in self._seen.items():
            kept = [slice(None) if mask is None else mask.cpu().numpy() for _, mask, _ in calls]
            values = np.concatenate([call[2].cpu().numpy()[real] for call, real in zip(calls, kept, strict=True)])
            if self._same_layout:
                places = np.arange(len(values))
            else:
                places = np.concatenate([call[0][real] for call, real in zip(calls, kept, strict=True)])
            sketches[key] = Sketch(places, values)
        return sketches


@cache
def _projection(width: int, device: torch.device) -> Tensor:
    return torch.randn(width, _WIDTH, generator=torch.Generator().manual_seed(width), device="cpu").to(device)


def sketch_error(first: Sketch, second: Sketch, spared: float = 0.0) -> float | None:
    """The largest relative error of a block of the tokens that both have.

    In a trained model a few tokens have huge values, which magnify rounding. So if a share of the worst is `spared`,
    no token counts for more than a usual one either.
    """
    _, here, there = np.intersect1d(first.places, second.places, assume_unique=True, return_indices=True)
    if not len(here):
        return None
    expected, found = first.values[here].astype(np.float64), second.values[there].astype(np.float64)
    is_finite = np.isfinite(expected).all(axis=1)
    if (is_finite != np.isfinite(found).all(axis=1)).any():
        return math.inf
    if not is_finite.any():
        return 0.0
    sizes = np.square(expected[is_finite]).sum(axis=1)
    squares = np.square(found[is_finite] - expected[is_finite]).sum(axis=1)
    if spared and sizes.any():
        weights = 1 / np.maximum(sizes, np.median(sizes[sizes > 0]))
        sizes, squares = sizes * weights, squares * weights
        squares[squares > np.quantile(squares, 1 - spared)] = 0
    blocks = np.array_split(np.arange(len(sizes)), max(1, len(sizes) // _BLOCK_TOKENS))
    # A block of very small values is held against the usual ones.
    return max(relative(squares[block].sum(), max(sizes[block].sum(), sizes.mean() * len(block))) for block in blocks)


def relative(squared_difference: float, squared_size: float) -> float:
    if not squared_difference:
        return 0.0
    ratio = math.sqrt(squared_difference / squared_size) if squared_size else math.inf
    return math.inf if math.isnan(ratio) else ratio
