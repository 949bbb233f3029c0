"""The model's mixers on the documents of a microbatch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.comm.device import to_device
from launcher.compat.torch import FakeTensor
from launcher.models.arguments import Arguments, by_key, call_with, value_at, with_value
from launcher.models.mixing import LayerArguments, Prelude, run_alone, run_by_document
from launcher.operators.tape import Tape
from launcher.randomness.keys import BatchKeys
from launcher.shards.model_plan import Mixer
from launcher.training.batch import Batch
from launcher.training.job import Job
from launcher.training.keyword_batch import inputs_by_document

_TRIAL_LENGTHS = [24, 40]
# A kernel rounds differently where a document starts inside one of its chunks, and may do so in bf16.
_TRIAL_TOLERANCE = 0.05


def make_preludes(job: Job) -> "_Preludes | None":
    """Call it before anything changes the model, which it copies."""
    blueprint, mixers = job.blueprint, job.blueprint.plan.mixers
    if not job.layout.cuts_documents or not any(mixer.remade for mixer in mixers):
        return None
    like = torch.empty(0, dtype=job.dtype, device=job.groups.device)
    return _Preludes(job, Prelude(job.model, blueprint.parts, blueprint.trace, mixers, like))


def mix_by_document(job: Job, preludes: "_Preludes | None") -> None:
    """Each mixer is then to be given whole rows. Call it ahead of all that is to run once for a microbatch."""
    if not job.layout.cuts_documents:
        return
    for mixer in job.blueprint.plan.mixers:
        module = job.model.get_submodule(mixer.name)
        forward = _ByDocument(job, mixer, module.forward, preludes if mixer.remade else None)
        # Compiled code would take the documents as constants.
        module.forward = torch.compiler.disable(forward.run)


class _Preludes:
    """The prelude's results for the running microbatch, which all layers share."""

    def __init__(self, job: Job, prelude: Prelude) -> None:
        self._prelude = prelude
        self._by_document = partial(inputs_by_document, blueprint=job.blueprint, dtype=job.dtype)
        self._batch: Batch | None = None
        self._results: list[LayerArguments] = []

    def of(self, batch: Batch) -> list[LayerArguments]:
        """For each document; or, where each row is one, for all rows together."""
        if batch is not self._batch:
            self._batch, self._results = batch, self._run(batch)
        return self._results

    def _run(self, batch: Batch) -> list[LayerArguments]:
        if batch.inputs is not None:
            return [self._prelude(**inputs) for inputs in self._by_document(batch)]
        assert batch.whole is not None
        rows = batch.whole.samples.input_ids[:, : batch.whole.length]
        ids = to_device(np.pad(rows, ((0, 0), (0, batch.length - rows.shape[1]))), batch.input_ids.device)
        pieces = ids.view(1, -1).split(_lengths(batch), dim=1) if batch.documents else [ids]
        return [self._prelude(piece) for piece in pieces]


class _ByDocument:
    def __init__(self, job: Job, mixer: Mixer, forward: Callable[..., Any], preludes: _Preludes | None) -> None:
        self._task, self._mixer, self._forward, self._preludes = job.task, mixer, forward, preludes
        self._draws = job.exact_draws is not None and job.exact_draws.draws_in(mixer.name)
        self._takes_boundaries = None if mixer.is_recurrent and not self._draws else False
        """Whether its kernels keep documents apart themselves. None until that has been tried."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        batch, mixer, arguments = self._task.batch, self._mixer, by_key(args, kwargs)
        alone = self._preludes.of(batch) if self._preludes else None
        if batch.documents is None:
            return run_alone(mixer, self._forward, arguments, alone[0] if alone else None)
        lengths, hidden = _lengths(batch), value_at(arguments, mixer.by_token[0][0])
        if self._takes_boundaries is None:
            self._takes_boundaries = not isinstance(hidden, FakeTensor) and self._try_boundaries(arguments, hidden)
        if self._takes_boundaries:
            return self._with_boundaries(arguments, hidden, lengths)
        forward = self._forward
        if self._draws and batch.keys:
            forward = partial(self._with_next_keys, _keys_by_document(batch.keys, batch))
        return run_by_document(mixer, forward, arguments, lengths, alone or [None] * len(lengths))

    def _with_next_keys(self, keys: Iterator[BatchKeys], /, *args: Any, **kwargs: Any) -> Any:
        with self._task.drawing_with(next(keys)):
            return self._forward(*args, **kwargs)

    def _with_boundaries(self, arguments: Arguments, hidden: Tensor, lengths: list[int]) -> Any:
        """One call on all rows end to end, with the documents given as transformers hands them to fused kernels."""
        bounds = to_device(np.cumsum([0, *lengths], dtype=np.int32), hidden.device)
        numbers = to_device(np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None], hidden.device)
        arguments = with_value(arguments, self._mixer.by_token[0][0], hidden.flatten(0, 1)[None])
        result = call_with(self._forward, arguments | {"cu_seq_lens_q": bounds, "seq_idx": numbers})
        path, _ = self._mixer.results[0]
        return with_value(result, path, value_at(result, path).view_as(hidden))

    @torch.no_grad()
    def _try_boundaries(self, arguments: Arguments, like: Tensor) -> bool:
        """A mixer may take the boundaries and ignore them, so check that a document ignores the one before it."""
        first = _TRIAL_LENGTHS[0]
        hidden_path, _ = self._mixer.by_token[0]
        path, _ = self._mixer.results[0]
        shape, generator = (1, sum(_TRIAL_LENGTHS), *like.shape[2:]), torch.Generator().manual_seed(0)
        one = torch.randn(shape, generator=generator).to(like)
        other = torch.cat([-2 * one[:, :first], one[:, first:]], dim=1)
        run = partial(self._with_boundaries, arguments, lengths=_TRIAL_LENGTHS)
        # A recomputed layer repeats its random numbers and its tape, but not this trial.
        with torch.random.fork_rng([] if like.is_cpu else [like.device]), Tape(False, False).running():
            try:
                results = [value_at(run(hidden), path)[:, first:].float() for hidden in (one, other)]
            except (TypeError, ValueError):  # It takes no such arguments, or its kernels are not installed.
                return False
            alone = value_at(call_with(self._forward, with_value(arguments, hidden_path, one[:, first:])), path)
        return torch.equal(*results) and bool((results[0] - alone).norm() < _TRIAL_TOLERANCE * alone.float().norm())


def _keys_by_document(keys: BatchKeys, batch: Batch) -> Iterator[BatchKeys]:
    assert batch.documents is not None
    for row, starts in enumerate(batch.documents.starts):
        for start, stop in pairwise([*starts, batch.length]):
            yield keys.of_document(row, start, stop)


def _lengths(batch: Batch) -> list[int]:
    assert batch.documents is not None
    return np.diff(batch.documents.host_bounds.numpy()).tolist()
