"""A script runs once on each rank. Where the ranks differ and must not, the gradient would be wrong in silence."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from launcher.comm.collectives import largest
from launcher.comm.groups import Groups
from launcher.data import Samples
from launcher.errors import Problem, RequestError, RunError

_NOBODY = -(2**62)


def check_same_model(model: nn.Module, groups: Groups) -> None:
    tensors = model.state_dict(keep_vars=True)
    if blank := [name for name, tensor in tensors.items() if tensor.is_meta]:
        cause = f"{blank[0]} has no values: the model is on the meta device, or was parallelized before"
        raise RequestError(Problem("parallelize", cause, "make it anew on the CPU, or name it and let each rank read"))
    trained = [(name, tensor.requires_grad) for name, tensor in tensors.items()]
    if _differences({0: _digest(trained, tensors.values())}, 1, groups):
        fix = "make it in the same way on every rank, from the generators as launch has seeded them"
        raise RequestError(Problem("parallelize", "the ranks have made models that differ", fix))


def check_same_batch(samples: Samples, settings: tuple[Any, ...], groups: Groups) -> None:
    readers = groups.degrees.data_parallel_size
    arrays = (samples.input_ids, samples.labels, samples.lengths, samples.positions, *samples.columns.values())
    inputs = (value for row in samples.inputs or () for document in row for value in document.values())
    tensors = [torch.from_numpy(array) for array in (*arrays, *inputs) if isinstance(array, np.ndarray) and array.size]
    digests = {groups.topology.data_parallel_rank(groups.rank): _digest(None, tensors), readers: _digest(settings, ())}
    if places := _differences(digests, readers + 1, groups):
        if places == [readers]:
            raise RunError("the ranks gave train_step different values of lr or clip_norm")
        raise RunError(
            "ranks that split a model or a sequence between them were given different samples: "
            "make the same global batch on every rank, and pass run.my_slice(batch)"
        )


def _digest(values: object, tensors: Iterable[Tensor]) -> int:
    digest = xxhash.xxh3_64(repr(values).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.intdigest() >> 3


def _differences(digests: dict[int, int], places: int, groups: Groups) -> list[int]:
    """The places for which two ranks have given different digests."""
    extremes = torch.full((places, 2), _NOBODY)
    for place, digest in digests.items():
        extremes[place] = torch.tensor([digest, -digest])
    return largest(extremes, groups.world, groups.device).sum(dim=1).nonzero().flatten().tolist()
