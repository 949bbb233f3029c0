"""The stacks that people would use instead, each set up as its own documentation advises.

Each takes a model folder and returns a function that trains one step on this rank and gives the step's loss.
Each imports only what it needs, since its start is timed too.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

LR, CLIP = 1e-4, 1.0
Step = Callable[[Tensor], float]
"""From the global batch [rows, tokens] to its loss."""


@dataclass(frozen=True)
class Work:
    folder: str
    rows: int
    recompute: bool = False

    def model(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32, use_cache=False).train()
        if self.recompute:
            model.gradient_checkpointing_enable()
        return model


def _adamw(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=LR, fused=True)


class _MuonAndAdamW:
    """As torch's documentation pairs them: Muon for the matrices of the layers, and AdamW for the rest."""

    def __init__(self, model: nn.Module) -> None:
        named = dict(model.named_parameters())
        matrices = [named.pop(name) for name, weight in list(named.items()) if ".layers." in name and weight.ndim == 2]
        self._both = torch.optim.Muon(matrices, lr=LR, adjust_lr_fn="match_rms_adamw"), _adamw(named.values())

    def step(self) -> None:
        for optimizer in self._both:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self._both:
            optimizer.zero_grad()


def _my_rows(batch: Tensor) -> tuple[Tensor, ...]:
    return batch.chunk(dist.get_world_size())[dist.get_rank()].split(1)


def _mean_over_ranks(loss: Tensor) -> float:
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def _accumulate(model: Any, optimizer: Any, around: Callable[[bool], Any], batch: Tensor) -> Tensor:
    rows, total = _my_rows(batch), torch.zeros(())
    for row in rows:
        with around(row is rows[-1]):
            loss = model(input_ids=row, labels=row).loss / len(rows)
            loss.backward()
        total += loss.detach()
    nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return total


def floor(work: Work) -> Step:
    """Each rank's share of the batch, with no communication. Its losses are not the run's."""
    model = work.model()
    step = partial(_accumulate, model, _adamw(model.parameters()), lambda last: nullcontext())
    return lambda batch: step(batch).item()


def ddp(work: Work, shard_optimizer: bool = False, muon: bool = False) -> Step:
    model = nn.parallel.DistributedDataParallel(work.model(), gradient_as_bucket_view=True, forward_sync_buffers=False)
    if shard_optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer: Any = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=LR, fused=True
        )
    else:
        optimizer = _MuonAndAdamW(model) if muon else _adamw(model.parameters())
    step = partial(_accumulate, model, optimizer, lambda last: nullcontext() if last else model.no_sync())
    return lambda batch: _mean_over_ranks(step(batch))


def fsdp(work: Work, stage: int) -> Step:
    from torch.distributed.fsdp import fully_shard

    model, mesh = work.model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=stage == 3)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)

    def around(last: bool) -> Any:
        model.set_requires_gradient_sync(last or stage > 1)
        model.set_reshard_after_backward(last or stage == 3)
        return nullcontext()

    step = partial(_accumulate, model, _adamw(model.parameters()), around)
    return lambda batch: _mean_over_ranks(step(batch))


def zero(work: Work, stage: int) -> Step:
    import deepspeed

    # Its shared-memory collectives need a compiler and minutes at every first start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = work.model()
    settings = {
        "train_batch_size": work.rows,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000_000},
    }
    engine = deepspeed.initialize(model=model, optimizer=_adamw(model.parameters()), config=settings)[0]

    def step(batch: Tensor) -> float:
        rows, total = _my_rows(batch), torch.zeros(())
        for row in rows:
            loss = engine(input_ids=row, labels=row).loss
            engine.backward(loss)
            engine.step()
            total += loss.detach() / len(rows)
        return _mean_over_ranks(total)

    return step


def _next_token_loss(logits: Tensor, row: Tensor) -> Tensor:
    targets = nn.functional.pad(row[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def dtensor(work: Work) -> Step:
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

    model = work.model()
    plan: dict[str, Any] = {
        f"model.{pattern}": ColwiseParallel() if style == "colwise" else RowwiseParallel()
        for pattern, style in model.config.base_model_tp_plan.items()
        if pattern.startswith("layers")
    }
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    split, whole = ([p for p in model.parameters() if isinstance(p, DTensor) == kind] for kind in (True, False))
    optimizer = _adamw([{"params": split}, {"params": whole}])

    def step(batch: Tensor) -> float:
        total = 0.0
        for row in batch.split(1):
            with loss_parallel():
                loss: Any = _next_token_loss(model(input_ids=row).logits, row) / len(batch)
                loss.backward()
            total += loss.full_tensor().item()
        split_norm: Any
        split_norm, whole_norm = (nn.utils.get_total_norm([p.grad for p in part]) for part in (split, whole))
        for part in (split, whole):
            nn.utils.clip_grads_with_norm_(part, CLIP, torch.hypot(split_norm.full_tensor(), whole_norm))
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


class _Half(nn.Module):
    """The first or the last half of a Llama's layers, cut as torch's tutorial does it."""

    def __init__(self, model: Any, first: bool) -> None:
        super().__init__()
        self.first, self.body, middle = first, model.model, len(model.model.layers) // 2
        self.body.layers = self.body.layers[:middle] if first else self.body.layers[middle:]
        self.head = nn.Identity() if first else model.lm_head
        if first:
            self.body.norm = nn.Identity()
        else:
            self.body.embed_tokens = None

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(**{"input_ids" if self.first else "inputs_embeds": inputs}).last_hidden_state)


def pipeline(work: Work) -> Step:
    from torch.distributed import pipelining

    half = _Half(work.model(), first=dist.get_rank() == 0)
    stage = pipelining.PipelineStage(half, dist.get_rank(), 2, torch.device("cpu"))
    schedule, optimizer = pipelining.Schedule1F1B(stage, work.rows, _next_token_loss), _adamw(half.parameters())

    def step(batch: Tensor) -> float:
        losses: list[Tensor] = []
        if half.first:
            schedule.step(batch)
        else:
            schedule.step(target=batch, losses=losses, return_outputs=False)
        squares = nn.utils.get_total_norm([p.grad for p in half.parameters() if p.grad is not None]) ** 2
        totals = torch.stack([squares, sum(losses, torch.zeros(())).detach() / work.rows])
        dist.all_reduce(totals)
        nn.utils.clip_grads_with_norm_(half.parameters(), CLIP, totals[0].sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return totals[1].item()

    return step


Contenders = dict[str, Callable[[Work], Step]]


@dataclass(frozen=True)
class Case:
    layout: str
    peers: Contenders
    rows: int = 4
    optim: str = "adamw"

    @property
    def overrides(self) -> list[str]:
        return [f"optim={self.optim}", *(f"parallel.{item}" for item in self.layout.split())]


def _sharded(stage: int) -> Contenders:
    return {"FSDP2": partial(fsdp, stage=stage), f"ZeRO-{stage}": partial(zero, stage=stage)}


CASES = {
    "dp": Case("dp=2", {"DDP": ddp}),
    "stage1": Case("sharding=2 sharding_stage=1", _sharded(1) | {"DDP+ZRO": partial(ddp, shard_optimizer=True)}),
    "stage2": Case("sharding=2 sharding_stage=2", _sharded(2)),
    "stage3": Case("sharding=2 sharding_stage=3", _sharded(3)),
    "mp": Case("mp=2", {"DTensor": dtensor}),
    "pp": Case("pp=2", {"pipelining": pipeline}, rows=8),
    "muon": Case("sharding=2", {"DDP+Muon": partial(ddp, muon=True)}, optim="muon"),
}
