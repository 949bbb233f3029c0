"""One rank's share of a run: its place in the data, and the training step."""

import json
import math
import time
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from launcher.comm.collectives import all_reduce
from launcher.comm.device import to_device
from launcher.comm.groups import Groups
from launcher.compat.torch import foreach_mul_
from launcher.config import Config
from launcher.config.changes import changed
from launcher.data import Dataset, Samples, open_dataset
from launcher.data.arrays import Ints
from launcher.errors import RunError
from launcher.models.blueprint import Blueprint
from launcher.models.flops import count_flops
from launcher.models.initialisation import derive_seed
from launcher.objectives.base import Objective, make_objective
from launcher.optim.optimizer import LossScale, optimizer_counters, restore_optimizer
from launcher.optim.schedule import learning_rate
from launcher.plugin import Plugin, plugins_for
from launcher.shards import ShardedTensor
from launcher.topology import Degrees
from launcher.topology.axes import REPLICA_AXES, SAME_ROWS_AXES, SEED_AXES
from launcher.training.balancing import BiasBalancing
from launcher.training.batch import Batch, document_lengths, objective_rows, real_rows
from launcher.training.blueprints import blueprint_of
from launcher.training.callback import Metrics
from launcher.training.dealing import Dealer
from launcher.training.figures import Terms, peak_memory_term, summed
from launcher.training.gradients import owned_square_sum, values_of
from launcher.training.joining import attends_quickly, longest_joined_row
from launcher.training.length import with_steps
from launcher.training.objective_checks import for_task
from launcher.training.predictions import Predictions
from launcher.training.rank_model import RankModel
from launcher.training.reader import Reader
from launcher.training.reference_scores import ReferenceScores
from launcher.training.shared_sums import SharedSums
from launcher.training.teacher import Teacher

Observer = Callable[[list[ShardedTensor]], None]


def group_kinds(config: Config, degrees: Degrees) -> set[str]:
    """The kinds of process group that a `Trainer` uses."""
    kinds = {kind for plugin in plugins_for(config, degrees) for kind in plugin.group_kinds()}
    if degrees.size(*REPLICA_AXES) > 1:
        kinds.add(degrees.group_kind(REPLICA_AXES))
    return kinds


class Trainer(RankModel):
    def __init__(
        self,
        config: Config,
        groups: Groups,
        plugins: Sequence[Plugin] | None = None,
        *,
        blueprint: Blueprint | None = None,
        dataset: Dataset | None = None,
        objective: Objective | None = None,
    ) -> None:
        blueprint = blueprint or blueprint_of(config)
        config = changed(config, {"model.task": blueprint.config.task})  # Checkpoints record it.
        self.dataset = open_dataset(config, blueprint.vocab_size) if dataset is None else dataset
        _check_ranks_agree(self.dataset, blueprint, groups)
        config = with_steps(config, self.dataset)
        # These read the model before the plugins cut it.
        self._flops, self._balancing = count_flops(blueprint), BiasBalancing(config, blueprint)
        plugins = plugins_for(config, groups.degrees) if plugins is None else plugins
        self.objective = for_task(objective or make_objective(config.objective), blueprint)
        longest = 0
        if not self.objective.teacher:  # It runs the same microbatches, and might not take them joined.
            longest = longest_joined_row(config, blueprint, plugins, self.objective.rows_per_example)
        super().__init__(config, groups, blueprint, groups.degrees, plugins)
        self.job.task.objective = self.objective
        gains = self.job.tokens.trims and attends_quickly(groups.device, self.job.dtype)
        longest = _least_of_ranks(longest if gains else 0, groups)
        self.job.tokens = replace(self.job.tokens, longest_joined=longest)
        self.reference = ReferenceScores(self) if self.objective.needs_reference else None
        self._teacher = Teacher(self, self.objective.teacher) if self.objective.teacher else None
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
        """This rank's samples of each global batch, before any are dealt by length."""
        self.step_rows = np.array(self.my_rows)
        """Those that it runs in the present step, or ran in the last."""
        self.predictions = Predictions(config, self.job.task, self.my_rows)
        self.data_seconds = 0.0
        """How long the last step took to get its batch."""
        self.tokens_read = 0
        """The tokens in this rank's rows of the last step."""
        self.flops = 0.0
        """What MFU counts of the last step, over all ranks."""
        self.flags: dict[str, Callable[[], bool]] = {}
        """Questions that each rank answers in each step. The answers travel with the step's figures."""
        self.raised: set[str] = set()
        """The flags to which some rank said yes in the last step."""
        # A dataset of the user's own draws from the global generators, which a second thread would take from dropout.
        self.reader = Reader(self.dataset, self.my_rows, in_thread=not config.data._target_, dealer=self._make_dealer())
        self._shared_sums = SharedSums(self.engine.trained, groups, self.engine.replica_axes)
        self._loss_scale = LossScale() if self.job.dtype == torch.float16 else None
        self._optimizer_steps = 0

    def _make_dealer(self) -> Dealer | None:
        train, tokens = self.config.train, self.job.tokens
        # A script reads its own slice of each batch.
        if self.config.script or not (train.deal_by_length and tokens.trims and self.dataset.knows_lengths):
            return None
        return Dealer(self.dataset, self.my_rows, train.global_batch, train.micro_batch, pads=not tokens.longest_joined)

    def counters(self) -> dict[str, Any]:
        """The rest of the state, as JSON."""
        counters: dict[str, Any] = {"step": self.step, "samples": self.samples, "optimizer_step": self._optimizer_steps}
        if self.total_tokens is not None:
            counters["tokens"] = self.total_tokens
        if self._loss_scale:
            counters |= {"loss_scale": self._loss_scale.value, "clean_steps": self._loss_scale.clean_steps}
        if self.reference and self.reference.start:
            counters["reference"] = self.reference.start
        return counters | optimizer_counters(self.engine.optimizer)

    def restore(self, counters: dict[str, Any]) -> None:
        """Continue from `counters`, and from the values that the tensors of `state` now have."""
        self.step, self.samples = counters.get("step", 0), counters.get("samples", 0)
        self.total_tokens = counters.get("tokens", None if self.samples else 0)
        self._optimizer_steps = counters.get("optimizer_step", 0)
        if self._loss_scale and counters.get("loss_scale"):
            self._loss_scale = LossScale(counters["loss_scale"], counters.get("clean_steps", 0))
        if self.reference and "reference" in counters:
            self.reference.start = counters["reference"]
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
        if samples is None:
            next_place = None if self.step + 1 >= train.steps else self.samples + train.global_batch
            self.step_rows, samples = self.reader.take(self.samples, next_place)
        else:
            self.step_rows = np.array(self.my_rows)
        samples = self.with_reference(samples)
        place = (0 if axis in self.job.layout.whole_row_axes else at[axis] for axis in SEED_AXES)
        # Seeded anew in each step, so that checkpoints need no generator state.
        torch.manual_seed(derive_seed(train.seed, self.step, *place))
        batches = self._with_keys(self.microbatches(samples))
        self.data_seconds, self.tokens_read = time.perf_counter() - started, int(samples.lengths.sum())

        counts = self._counts(samples)
        weight = all_reduce(to_device(np.array([counts["weight"]], np.float64), groups.device), groups.world)[0]
        task.loss_scale.fill_(self._loss_scale.value if self._loss_scale else 1.0)
        copies = groups.degrees.size(*self.job.layout.whole_row_axes)
        task.token_weight = task.loss_scale / (copies * weight.where(weight > 0, 1)).float()

        metrics: Metrics = {"step": self.step + 1}
        rate = learning_rate(self.config, self.step + 1) if lr is None else lr
        for group in self.engine.optimizer.param_groups:
            group["lr"] = rate
        clip = train.clip_norm if clip is None else clip
        with self._teaching(batches):
            self.engine.step(batches, partial(self._prepare_update, counts, clip, metrics, observe))

        self.step += 1
        self.samples += train.global_batch
        if isinstance(self.dataset, Sized):  # A script's own batches have no epochs.
            metrics["epoch"] = self.samples / len(self.dataset)
        if self.total_tokens is not None:
            metrics["total_tokens"] = self.total_tokens = self.total_tokens + int(counts["read"])
        seconds, self.flops = time.perf_counter() - started, counts["flops"]
        return metrics | {
            "lr": rate,
            "tokens": int(counts["tokens"]),
            "step_seconds": seconds,
            "tokens_per_second": counts["read"] / seconds,
            "peak_memory_bytes": int(counts["peak_memory"]),
        }

    def evaluate(self, samples: Samples) -> dict[str, float]:
        """A global batch's sums, from this rank's rows: `loss`, the objective's metrics, `weight` and `tokens`."""
        samples = self.with_reference(samples)
        counts, batches = self._counts(samples), self.microbatches(samples)
        with self._teaching(batches), self.evaluating(self.objective):
            self.engine.forward(batches)
            terms: Terms = {**self.job.task.take_sums(), "weight": counts["weight"], "tokens": counts["tokens"]}
        totals = summed(terms | self.predictions.terms(), self.groups)
        self.predictions.gather(totals)
        return {name: total.item() for name, total in totals.items()}

    def with_reference(self, samples: Samples) -> Samples:
        return self.reference.attach(samples) if self.reference else samples

    def microbatch_rows(self, microbatch: int) -> Ints:
        """Where the rows of one of the step's microbatches stand in the global batch. A pair is two rows."""
        each = self.objective.rows_per_example
        samples = self.step_rows.reshape(-1, self.config.train.micro_batch)[microbatch]
        return (samples[:, None] * each + np.arange(each)).flatten()

    def _with_keys(self, batches: list[Batch]) -> list[Batch]:
        return [
            self.job.with_keys(batch, self.step, self.microbatch_rows(number).tolist())
            for number, batch in enumerate(batches)
        ]

    def _teaching(self, batches: list[Batch]) -> AbstractContextManager[None]:
        return self._teacher.teaching(batches) if self._teacher else nullcontext()

    def _counts(self, samples: Samples) -> dict[str, float]:
        """This rank's terms of the step's weight and of its tokens. Of the ranks with the same rows, one counts."""
        real = samples.rows(real_rows(samples, self.objective.rows_per_example))
        if any(self.groups.at[axis] for axis in SAME_ROWS_AXES) or not len(real.lengths):
            return {"weight": 0, "tokens": 0, "read": 0, "flops": 0}
        rows = objective_rows(real, torch.from_numpy)
        predicted = int(rows["loss_mask"].sum())
        flops = self._flops.of(document_lengths(real), predicted) if self._flops else 0
        weight = float(self.objective.weight(rows))
        return {"weight": weight, "tokens": predicted, "read": int(real.lengths.sum()), "flops": flops}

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
        sums = self.job.task.take_sums()
        figures = self.engine.figures()
        terms: Terms = {**sums, "squares": owned_square_sum(shards, grads), **counts, **figures}
        terms |= self._router_loss.take() if self._router_loss else {}
        self.reader.while_waiting()
        terms |= {"flags": [ask() for ask in self.flags.values()], "peaks": peak_memory_term(self.groups)}
        totals = summed(terms | self.predictions.terms(), self.groups)
        self.predictions.gather(totals)

        counts |= {name: totals[name].item() for name in counts} | {"peak_memory": totals["peaks"].max().item()}
        self.raised = {name for name, votes in zip(self.flags, totals["flags"].tolist(), strict=True) if votes}
        metrics |= {name: totals[name].item() / (counts["weight"] or 1) for name in sums}
        metrics |= {name: int(totals[name].item()) for name in figures} | self.predictions.take_metrics()
        loss = metrics["loss"]
        norm = metrics["grad_norm"] = math.sqrt(totals["squares"].item()) / scale
        if self._router_loss:
            metrics |= self._router_loss.metrics(totals)
        if observe:
            pairs = zip(shards, grads, strict=True)
            observe([ShardedTensor("grad", shard, grad.to_dense() / scale) for shard, grad in pairs])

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
            foreach_mul_([values_of(grad) for grad in grads], factor)
        if self._router_loss:
            self._balancing.update(self.job, totals["expert_load"])
        self._optimizer_steps += 1
        return True


def _least_of_ranks(value: int, groups: Groups) -> int:
    """For what a rank has found by trying the model, since rounding may differ between nodes."""
    least = torch.tensor(value)
    dist.all_reduce(least, dist.ReduceOp.MIN, group=groups.control)
    return int(least)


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
