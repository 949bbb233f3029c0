"""The inside of DeepSpeed's ZeRO optimizers: their flat partitions. Tried on DeepSpeed 0.20.3."""

from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.runtime.utils import all_gather_dp_groups
from deepspeed.runtime.zero import partitioned_param_coordinator
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from torch import Tensor

from launcher.compat.patching import patched


def skip_shared_memory_operator() -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def initialize(**options: Any) -> Any:
    """The engine. For bf16 at stage 1 it would choose an optimizer with other partitions than ZeRO's own."""
    with patched(deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check", lambda *_: ZERO_OPTIMIZATION):
        return deepspeed.initialize(**options)[0]


def comparing_within(group: dist.ProcessGroup) -> AbstractContextManager[None]:
    """Stage 3 checks that all ranks use the same parameters, but only the first mp rank has a row's bias."""

    def compare(ids: list[int]) -> None:
        of_each: list[Any] = [None] * group.size()
        dist.all_gather_object(of_each, ids, group)
        if any(theirs != ids for theirs in of_each):
            raise RuntimeError("the ranks of a ZeRO-3 group used different modules or parameters")

    return patched(partitioned_param_coordinator, "assert_ints_same_as_other_ranks", compare)


def masters(zero: Any, stage: int) -> list[Tensor]:
    """This rank's flat fp32 weights, for each parameter group."""
    return zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups


def fragment(zero: Any, stage: int, parameter: Any, rank: int) -> tuple[int, int, int]:
    """The run of a parameter that a rank updates: its start in the parameter, its start in the master, its length."""
    if stage == 3:
        _, at, size = zero.grad_position[zero.get_param_id(parameter)]
        return size * rank, at, max(0, min(size, parameter.ds_numel - size * rank))
    mapping = parameter._hp_mapping
    if mapping is None:
        return 0, 0, 0
    return mapping.lp_fragment_address.start, mapping.hp_fragment_address.start, mapping.lp_fragment_address.numel


def partition(parameter: Any, rank: int) -> tuple[int, Tensor]:
    """At stage 3: where a rank's run of a parameter starts, and its values."""
    size = parameter.ds_tensor.numel()
    return size * rank, parameter.ds_tensor.detach()[: max(0, min(size, parameter.ds_numel - size * rank))]


def publish(zero: Any, stage: int, rank: int) -> None:
    """Hand the master weights to the model, as the end of a step does."""
    groups = range(len(masters(zero, stage)))
    if stage == 3:
        zero._partition_all_parameters()
        for group in groups:
            zero._reassign_or_swap_out_partitioned_parameters(group)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
        return
    for partitions, master in zip(zero.parallel_partitioned_bit16_groups, masters(zero, stage), strict=True):
        partitions[rank].data.copy_(master.data)
    all_gather_dp_groups(
        zero.bit16_groups_flat,
        zero.parallel_partitioned_bit16_groups,
        zero.real_dp_process_group,
        zero.nccl_start_alignment_factor,
        zero.allgather_bucket_size,
    )
    for group in groups:
        zero._update_model_bit16_weights(group)
