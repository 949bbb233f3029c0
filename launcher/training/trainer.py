"""One rank's share of a run: the model as the plugins cut it, and the training step."""

import json
import math
import time
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.comm.collectives import all_reduce
from launcher.comm.device import to_device
from launcher.comm.groups import Groups
from launcher.compat.torch import foreach_mul_
from launcher.config import Config
from launcher.data import IGNORED, Dataset, Samples, open_dataset
from launcher.errors import RunError
from launcher.models.blueprint import Blueprint
from launcher.models.flops import count_flops
from launcher.models.initialisation import derive_seed
from launcher.optim.optimizer import LossScale, optimizer_counters, restore_optimizer
from launcher.optim.schedule import learning_rate
from launcher.plugin import Plugin, plugins_for
from launcher.shards import ShardedTensor
from launcher.shards.layout import RankLayout
from launcher.topology import Degrees
from launcher.topology.axes import REPLICA_AXES, SAME_ROWS_AXES, SEED_AXES
from launcher.training.balancing import BiasBalancing
from launcher.training.batch import document_lengths, make_microbatches
from launcher.training.callback import Metrics
from launcher.training.figures import Terms, peak_memory_term, summed
from launcher.training.gradients import owned_square_sum
from launcher.training.job import Job
from launcher.training.layers import prepare_model
from launcher.training.length import with_steps
from launcher.training.reader import Reader
from launcher.training.shared_sums import SharedSums

Observer = Callable[[list[ShardedTensor]], None]


def group_kinds(config: Config, degrees: Degrees) -> set[str]:
    """The kinds of process group that a `Trainer` uses."""
    kinds = {kind for plugin in plugins_for(config, degrees) for kind in plugin.group_kinds()}
    if degrees.size(*REPLICA_AXES) > 1:
        kinds.add(degrees.group_kind(REPLICA_AXES))
    return kinds


class Trainer:
    """Its weights are zeros until `fill_weights` or a checkpoint gives them values."""

    def __init__(
        self,
        config: Config,
        groups: Groups,
        plugins: Sequence[Plugin] | None = None,
        *,
        blueprint: Blueprint | None = None,
        dataset: Dataset | None = None,
    ) -> None:
        self.config, self.groups = config, groups
        self.blueprint = blueprint or Blueprint(config.model, config.train.seed)
        self.dataset = open_dataset(config, self.blueprint.vocab_size) if dataset is None else dataset
        _check_ranks_agree(self.dataset, self.blueprint, groups)
        self.config = config = with_steps(config, self.dataset)
        self.step = 0
        """Steps done."""
        self.samples = 0
        """Samples consumed: the place in the data."""
        self.total_tokens: int | None = 0
        """The tokens of those samples, without padding. None after a checkpoint that did not count them."""
        self.stopping = False
        self.interrupted: Callable[[], bool] = lambda: False
        """All ranks call this during long work between steps. It shows that they live, and says whether to give up."""
        rows = config.train.global_batch // groups.degrees.data_parallel_size
        first = rows * groups.topology.data_parallel_rank(groups.rank)
        self.my_rows = range(first, first + rows)
        """The samples of each global batch that this rank reads."""
        self.data_seconds = 0.0
        """How long the last step took to get its batch."""
        self.flops = 0.0
        """What MFU counts of the last step, over all ranks."""
        self.flags: dict[str, Callable[[], bool]] = {}
        """Questions that each rank answers in each step. The answers travel with the step's figures."""
        self.raised: set[str] = set()
        """The flags to which some rank said yes in the last step."""
        # A dataset of the user's own draws from the global generators, which a second thread would take from dropout.
        self._reader = Reader(self.dataset, self.my_rows, in_thread=not config.data._target_)
        self._flops = count_flops(self.blueprint)

        plugins = plugins_for(config, groups.degrees) if plugins is None else plugins
        layout = RankLayout(self.blueprint.plan, config, groups.degrees, groups.at, plugins, groups.device.type)
        self.job = job = Job(layout, groups, self.blueprint)
        self._balancing = BiasBalancing(job)
        self._router_loss = prepare_model(job)
        _move_buffers(job.model, groups.device)
        self.engine = job.make_engine(job)
        self._shared_sums = SharedSums(self.engine.trained, groups, self.engine.replica_axes)
        self._loss_scale = LossScale() if job.dtype == torch.float16 else None
        self._optimizer_steps = 0

    def fill_weights(self) -> None:
        """Start from the pretrained weights, or from the seed."""
        model = self.config.model
        pretrained = PretrainedWeights(model.path, self.blueprint) if model.path and model.pretrained else None
        for slot, shard, tensor in self.state():
            if slot not in ("weight", "buffer"):
                continue
            for piece, view in shard.views(tensor):
                if pretrained and shard.name in pretrained:
                    pretrained.read_into(shard.name, piece.box, view)
                else:
                    view.copy_(self.blueprint.initial_values(shard.name, piece.box))
        self.engine.publish()

    def state(self) -> list[ShardedTensor]:
        """Live views of the master weights, the optimizer's state and the saved buffers."""
        job = self.job
        return self.engine.state() + [
            ShardedTensor("buffer", job.layout.held(shard), job.tensor(name))
            for name, shard in job.shards.items()
            if name in self.blueprint.buffers
        ]

    def counters(self) -> dict[str, Any]:
        """The rest of the state, as JSON."""
        counters: dict[str, Any] = {"step": self.step, "samples": self.samples, "optimizer_step": self._optimizer_steps}
        if self.total_tokens is not None:
            counters["tokens"] = self.total_tokens
        if self._loss_scale:
            counters |= {"loss_scale": self._loss_scale.value, "clean_steps": self._loss_scale.clean_steps}
        return counters | optimizer_counters(self.engine.optimizer)

    def restore(self, counters: dict[str, Any]) -> None:
        """Continue from `counters`, and from the values that the tensors of `state` now have."""
        self.step, self.samples = counters.get("step", 0), counters.get("samples", 0)
        self.total_tokens = counters.get("tokens", None if self.samples else 0)
        self._optimizer_steps = counters.get("optimizer_step", 0)
        if self._loss_scale and counters.get("loss_scale"):
            self._loss_scale = LossScale(counters["loss_scale"], counters.get("clean_steps", 0))
        restore_optimizer(self.engine.optimizer, self._optimizer_steps, counters)
        self.engine.publish()

    def train_step(
        self,
        observe: Observer | None = None,
        *,
        samples: Samples | None = None,
        lr: float | None = None,
        clip: float | None = None,
    ) -> Metrics:
        """One step on the next global batch. `observe` is shown the finished gradients, before clipping.

        A script gives its own `samples`, which are this rank's rows, and may give its own `lr` and `clip`.
        """
        started = time.perf_counter()
        train, task, groups, at = self.config.train, self.job.task, self.groups, self.groups.at
        torch.manual_seed(derive_seed(train.seed, self.step, *(at[axis] for axis in SEED_AXES)))
        if samples is None:
            is_last = self.step + 1 >= train.steps
            samples = self._reader.take(self.samples, None if is_last else self.samples + train.global_batch)
        batches = make_microbatches(samples, train.micro_batch, self.job.tokens, groups.device)
        self.data_seconds = time.perf_counter() - started

        counts = self._counts(samples)
        predicted = all_reduce(to_device(np.array([counts["tokens"]], np.int64), groups.device), groups.world)[0]
        task.loss_scale.fill_(self._loss_scale.value if self._loss_scale else 1.0)
        task.token_weight = task.loss_scale / predicted.clamp(min=1)
        task.loss_sum.zero_()

        metrics: Metrics = {"step": self.step + 1}
        rate = learning_rate(self.config, self.step + 1) if lr is None else lr
        for group in self.engine.optimizer.param_groups:
            group["lr"] = rate
        clip = train.clip_norm if clip is None else clip
        self.engine.step(batches, partial(self._prepare_update, counts, clip, metrics, observe))

        self.step += 1
        self.samples += train.global_batch
        if isinstance(self.dataset, Sized):  # A script's own batches have no epochs.
            metrics["epoch"] = self.samples / len(self.dataset)
        if self.total_tokens is not None:
            metrics["total_tokens"] = self.total_tokens = self.total_tokens + int(counts["read"])
        seconds, self.flops = time.perf_counter() - started, counts["flops"]
        speed = {"step_seconds": seconds, "tokens_per_second": counts["read"] / seconds}
        speed["peak_memory_bytes"] = int(counts["peak_memory"])
        return metrics | {"lr": rate, "tokens": int(counts["tokens"])} | speed

    @torch.no_grad()
    def summed_loss(self, samples: Samples) -> tuple[float, int]:
        """A global batch's summed loss and predicted tokens, from this rank's rows. Training is not affected."""
        task = self.job.task
        task.loss_sum.zero_()
        modes = {module: module.training for module in task.modules()}
        task.eval()
        try:
            rows = self.config.train.micro_batch
            self.engine.forward(make_microbatches(samples, rows, self.job.tokens, self.groups.device))
        finally:
            for module, training in modes.items():
                module.training = training
        totals = summed({"loss": task.loss_sum, "tokens": self._counts(samples)["tokens"]}, self.groups)
        return totals["loss"].item(), int(totals["tokens"])

    def _counts(self, samples: Samples) -> dict[str, float]:
        """This rank's terms of the tokens that are predicted and read. Of the ranks with the same rows, one counts."""
        if any(self.groups.at[axis] for axis in SAME_ROWS_AXES):
            return {"tokens": 0, "read": 0, "flops": 0}
        labels = samples.labels[:, 1:] if self.blueprint.trace.reads_tokens else samples.labels
        predicted = int((labels != IGNORED).sum())
        flops = self._flops.of(document_lengths(samples), predicted) if self._flops else 0
        return {"tokens": predicted, "read": int(samples.lengths.sum()), "flops": flops}

    def _prepare_update(
        self,
        counts: dict[str, float],
        clip: float | None,
        metrics: Metrics,
        observe: Observer | None,
        grads: list[Tensor],
    ) -> bool:
        """Finish, measure and clip the gradients, and say whether to apply them. `counts` become those of all ranks."""
        shards, scale = self.engine.trained, self._loss_scale.value if self._loss_scale else 1.0
        for hook in self.job.gradient_hooks:
            hook(shards, grads)
        self._shared_sums.add_up(grads)
        terms: Terms = {"loss": self.job.task.loss_sum, "squares": owned_square_sum(shards, grads), **counts}
        terms |= self._router_loss.take() if self._router_loss else {}
        self._reader.while_waiting()
        terms |= {"flags": [ask() for ask in self.flags.values()], "peaks": peak_memory_term(self.groups)}
        totals = summed(terms, self.groups)

        counts |= {name: totals[name].item() for name in counts} | {"peak_memory": totals["peaks"].max().item()}
        self.raised = {name for name, votes in zip(self.flags, totals["flags"].tolist(), strict=True) if votes}
        loss, norm = totals["loss"].item() / max(1, counts["tokens"]), math.sqrt(totals["squares"].item()) / scale
        metrics |= {"loss": loss, "grad_norm": norm}
        if self._router_loss:
            metrics |= self._router_loss.metrics(totals)
        if observe:
            observe([ShardedTensor("grad", shard, grad / scale) for shard, grad in zip(shards, grads, strict=True)])

        finite = math.isfinite(loss) and math.isfinite(norm)
        if self._loss_scale:
            metrics["loss_scale"] = scale
            self._loss_scale.update(overflowed=not finite)
        if not finite:
            if self._loss_scale and self._loss_scale.value >= 1:
                return False
            fix = "Try a lower optim.lr or some lr_schedule.warmup_steps."
            if self.step == 0:
                fix = self.job.first_step_advice or fix
            raise RunError(
                f"step {self.step + 1}: the loss is {loss:g} and the gradient norm is {norm:g}, so the run stopped "
                f"before the update. {fix}"
            )
        factor = (min(1.0, clip / (norm + 1e-6)) if clip else 1.0) / scale
        if factor != 1 and grads:
            foreach_mul_(grads, factor)
        if self._router_loss:
            self._balancing.update(totals["expert_load"])
        self._optimizer_steps += 1
        return True


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    """A buffer that modules share stays one tensor, since it is loaded under only one of its names."""
    moved = {buffer: buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, moved[buffer])


def _check_ranks_agree(dataset: Dataset, blueprint: Blueprint, groups: Groups) -> None:
    """Ranks are given one plan by a launch, but in a script each finds its own."""
    keys = torch.tensor([derive_seed(dataset.fingerprint), derive_seed(json.dumps(blueprint.plan.tensors))])
    extremes = torch.stack([keys, -keys])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=groups.control)
    data_differs, plan_differs = extremes.sum(dim=0).tolist()
    if data_differs:
        raise RunError("the ranks see different data: data.path or data._target_ must give the same rows on every node")
    if plan_differs:
        raise RunError("the ranks cut the model differently: install the same torch and transformers on every node")
