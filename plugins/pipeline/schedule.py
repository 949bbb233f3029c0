"""Running this rank's stages on one of torch's schedules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from launcher.comm.collectives import wire_device
from launcher.config.schema.parallel import ParallelConfig
from launcher.training.batch import Batch
from launcher.training.engine import Deferred, GradientSync
from launcher.training.job import Job

from .deferred import DeferredWeights
from .stages import Stage

_SCHEDULES: dict[str, Callable[..., Any]] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleZBVZeroBubble,
    "dualpipe": pipelining.ScheduleDualPipeV,
}
_DEFERRING = ("zero_bubble", "dualpipe")


def fits(parallel: ParallelConfig, microbatches: int) -> bool:
    """Whether the schedule can run this many microbatches."""
    if parallel.schedule == "interleaved":
        return microbatches >= parallel.pp and microbatches % (microbatches // parallel.pp) == 0
    return microbatches >= {"gpipe": 1, "dualpipe": 2 * parallel.pp}.get(parallel.schedule, parallel.pp)


class Pipeline:
    batches: list[Batch]
    sync: GradientSync

    def __init__(self, job: Job, stages: list[Stage], stage_count: int) -> None:
        self.job, self.stage_count = job, stage_count
        train, schedule = job.config.train, job.config.parallel.schedule
        self.microbatches = train.global_batch // job.groups.degrees.readers // train.micro_batch
        self.deferred = DeferredWeights(layer for layers in job.stages for layer in layers if schedule in _DEFERRING)
        self._stages = [_ScheduledStage(self, stage, local) for local, stage in enumerate(stages)]
        self._schedule = _SCHEDULES[schedule](
            self._stages if len(stages) > 1 else self._stages[0],
            self.microbatches,
            loss_fn=lambda loss, _: loss,
            # The loss is already divided by the tokens of the global batch.
            scale_grads=False,
        )

    def run(self, batches: list[Batch], sync: GradientSync) -> None:
        self.batches, self.sync = batches, sync
        # Stages look their microbatch up by its number, so the schedule gets nothing but placeholders to split.
        placeholders = torch.zeros(self.microbatches)
        first, last = self._stages[0].is_first, self._stages[-1].is_last
        self._schedule.step(*[placeholders] * first, target=placeholders if last else None, return_outputs=False)

    def activation(self) -> Tensor:
        """The shape of what passes between stages, so that torch need not run the model to find it."""
        job, degrees = self.job, self.job.groups.degrees
        ranks = degrees.sep * degrees.cp * (degrees.mp if job.config.parallel.sequence_parallel else 1)
        shape = [
            job.config.train.micro_batch,
            *job.blueprint.trace.calls[job.blueprint.parts.layers[0]][0].output.shape[1:],
        ]
        if job.blueprint.trace.reads_tokens:
            shape[1] = job.tokens.padded(job.config.data.seq_len) // ranks
        return torch.empty(shape, dtype=job.dtype, device="meta", requires_grad=True)


class _Call(nn.Module):
    """Hides the model from `PipelineStage`, which would switch off FSDP's resharding and gradient reduction."""

    def __init__(self, run: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = run


class _ScheduledStage(pipelining.PipelineStage):
    def __init__(self, pipeline: Pipeline, stage: Stage, local_index: int) -> None:
        self._pipeline, self._stage, self._local_index = pipeline, stage, local_index
        self._waiting: dict[int, Deferred] = {}
        self._finished = 0
        self._activation = pipeline.activation()
        super().__init__(
            _Call(self._compute),
            stage.index,
            pipeline.stage_count,
            wire_device(pipeline.job.groups["pp"], pipeline.job.groups.device),
            input_args=(torch.empty(1) if stage.is_first else self._activation,),
            output_args=(torch.empty((), requires_grad=True) if stage.is_last else self._activation,),
            group=pipeline.job.groups["pp"],
        )

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._pipeline.job.task.batch = self._pipeline.batches[fwd_chunk_id]
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        pipeline = self._pipeline
        deferring = pipeline.job.config.parallel.schedule in _DEFERRING
        pipeline.sync.before_backward(self._local_index, not deferring and self._count_one(), deferring)
        super().backward_one_chunk(bwd_chunk_id, loss, full_backward=True)
        if deferring:
            self._waiting[bwd_chunk_id] = pipeline.deferred.take()
            if full_backward:
                self.backward_weight_one_chunk(bwd_chunk_id)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        self._pipeline.sync.run_deferred(self._local_index, self._count_one(), self._waiting.pop(bwd_chunk_id))

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        # Private. At the turn of a V, torch 2.11 would greet its own rank, which gloo cannot do.
        return [send for send in super()._get_init_p2p_neighbors_ops() if send.group_peer != self.group_rank]

    def _count_one(self) -> bool:
        """Count a microbatch as finished, and say whether it was the step's last."""
        self._finished = (self._finished + 1) % self._pipeline.microbatches
        return self._finished == 0

    def _compute(self, received: Tensor) -> Tensor:
        task = self._pipeline.job.task
        task.compute = self._stage.compute
        output = task() if self.is_first else task(received.to(self._pipeline.job.groups.device))
        expected = self._activation
        if not self.is_last and (output.shape, output.dtype) != (expected.shape, expected.dtype):
            raise RuntimeError(f"stage {self.stage_index} made {output.dtype} {output.shape}, not {expected}")
        return output if self.is_last else output.to(self.device)
