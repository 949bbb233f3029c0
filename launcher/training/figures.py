"""A step's figures and flags, summed over all ranks in one collective, with the step's one wait for the device."""

import resource
import sys

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from launcher.comm.collectives import all_reduce
from launcher.comm.device import to_device
from launcher.comm.groups import Groups

Terms = dict[str, Tensor | ArrayLike]
"""This rank's terms: tensors on its device, or numbers on the host."""


def summed(terms: Terms, groups: Groups) -> dict[str, Tensor]:
    """The sums, in float64 on the host."""
    tensors = {
        name: term.double() if isinstance(term, Tensor) else to_device(np.array(term, np.float64), groups.device)
        for name, term in terms.items()
    }
    flat = all_reduce(torch.cat([tensor.flatten() for tensor in tensors.values()]), groups.world).cpu()
    sums = flat.split([tensor.numel() for tensor in tensors.values()])
    return {name: total.view(tensor.shape) for (name, tensor), total in zip(tensors.items(), sums, strict=True)}


def peak_memory_term(groups: Groups) -> np.ndarray:
    """A place for each rank, so that the sum shows every rank's peak."""
    peaks = np.zeros(groups.topology.world)
    if groups.device.type == "cuda":
        peaks[groups.rank] = torch.cuda.max_memory_allocated(groups.device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peaks[groups.rank] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return peaks
