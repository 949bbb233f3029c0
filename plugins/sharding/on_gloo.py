"""FSDP's collectives for gloo groups, whose own are several times slower."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.comm.collectives import is_gloo, reduce_scatter_into
from launcher.comm.shared_memory import shared_memory_of


def speed_up(unit: Any, group: ProcessGroup) -> None:
    if is_gloo(group):
        unit.set_custom_reduce_scatter(_ReduceScatter())
    if shared_memory_of(group):
        unit.set_custom_all_gather(_SharedAllGather())


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, **_: Any) -> None:
        reduce_scatter_into(output_tensor, input_tensor, group)


class _SharedAllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, **_: Any) -> None:
        shared = shared_memory_of(group)
        assert shared is not None
        shared.all_gather(output_tensor, input_tensor)
