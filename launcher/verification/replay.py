"""On the ranks of `launch verify --replay`: take one step, and leave or compare what it computed.

The first take leaves its gradients as a checkpoint, and its sketches as a file a rank. Each rank of the second reads
only what overlaps its own shards and tokens.
"""

import json
import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from launcher.checkpoint import Metadata
from launcher.checkpoint.load import load, open_together
from launcher.checkpoint.ranks import from_first, gather
from launcher.checkpoint.save import Saver
from launcher.cluster.network import host_name
from launcher.comm.device import forbid_tf32
from launcher.run.folder import write_json
from launcher.shards import ShardedTensor
from launcher.topology.axes import LAYER_AXIS
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer
from launcher.verification.replay_verdict import (
    PARAMETER,
    TAKE_FILE,
    Difference,
    Json,
    ReplayLimits,
    earliest,
    limits_for,
)
from launcher.verification.sketches import GRADIENT, Sketch, Sketcher, relative, sketch_error

# A gradient that is zero in exact arithmetic, such as a key bias's, is held against this share of the largest.
_SMALLEST_SHARE = 1e-2
# How much further off than the activations' gradients a parameter's may be in 16 bits, and how far at most.
# That stays below 1, which is the error of a gradient that is missing or doubled.
_MAGNIFIED, _MOST_ROUNDING = 4.0, 0.9


class ReplayTake(Callback):
    def __init__(
        self, same_layout: bool, keeps_dropout: bool, against: str | None = None, tolerance: float | None = None
    ) -> None:
        """`against` is the run folder of the first take, if this is the second."""
        self._same_layout, self._tolerance = same_layout, tolerance
        self._keeps_dropout = keeps_dropout
        self._rounding = 0.0
        """The largest error of an activation's gradient, with no token spared."""
        self._against = Path(against) if against else None

    def on_start(self, trainer: Trainer) -> None:
        if trainer.job.dtype == torch.float32:
            forbid_tf32()
        if trainer.blueprint.randomness and not self._keeps_dropout:
            trainer.job.task.eval()
        self._sketcher = Sketcher(trainer, self._same_layout)
        # All is done ahead of the update, which a loss that is not finite never reaches.
        trainer.train_step = partial(trainer.train_step, partial(self._observe, trainer))  # type: ignore[method-assign]

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        trainer.stopping = True

    def _observe(self, trainer: Trainer, gradients: list[ShardedTensor]) -> None:
        groups, folder, sketches = trainer.groups, Path(trainer.config.run.dir or "."), self._sketcher.take()
        differences: list[Difference] = []
        limits = None
        if self._against is None:
            arrays: dict[str, Any] = {
                f"{name}|{kind}|{field}": array
                for (name, kind), sketch in sketches.items()
                for field, array in sketch._asdict().items()
            }
            np.savez(folder / f"sketches_{groups.rank}.npz", **arrays)
            Saver(folder / "gradients", gradients, groups.saving).save(gradients, Metadata())
        else:
            path = self._against / TAKE_FILE
            first = from_first(lambda: json.loads(path.read_text()), groups.control)
            dtypes, has_experts = [first["dtype"], trainer.job.layout.dtype], bool(trainer.blueprint.parts.routers)
            limits = limits_for(dtypes, has_experts, self._tolerance, self._same_layout)
            differences += self._compare_sketches(trainer, sketches, first, limits)
            limits = limits._replace(parameter=self._parameter_limit(trainer, limits))
            differences += self._compare_gradients(trainer, gradients, limits.parameter)
        order = list(trainer.blueprint.trace.returned)
        ranks = gather((_seat(trainer), earliest(differences, order)), groups.control)
        is_first_of_stage = not any(at for axis, at in groups.at.items() if axis != LAYER_AXIS)
        modules = gather(list(self._sketcher.modules) if is_first_of_stage else [], groups.control)

        def write() -> None:
            stages = {name: seat["stage"] for (seat, _), names in zip(ranks, modules, strict=True) for name in names}
            take = {
                "seats": [seat for seat, _ in ranks],
                "differences": [difference._asdict() for _, found in ranks for difference in found],
                "order": order,
                "dtype": trainer.job.layout.dtype,
                "limits": limits._asdict() if limits else None,
                "stage_of": stages,
                "dropout": list(trainer.blueprint.randomness),
            }
            write_json(folder / TAKE_FILE, take)

        from_first(write, groups.control)

    def _compare_sketches(
        self, trainer: Trainer, sketches: dict[tuple[str, str], Sketch], first: Json, limits: ReplayLimits
    ) -> Iterator[Difference]:
        rank, rows = trainer.groups.rank, set(trainer.step_rows.tolist())
        stages = {first["stage_of"].get(name) for name in self._sketcher.modules}
        for partner, seat in enumerate(first["seats"]):
            overlaps = seat["stage"] in stages and not rows.isdisjoint(seat["rows"])
            if partner != rank if self._same_layout else not overlaps:
                continue
            with np.load(f"{self._against}/sketches_{partner}.npz") as theirs:
                for (name, kind), ours in sketches.items():
                    if f"{name}|{kind}|places" not in theirs:
                        continue
                    expected = Sketch(*(theirs[f"{name}|{kind}|{field}"] for field in Sketch._fields))
                    # Unequal counts mean that tokens went to other experts, and the rest are then out of step.
                    if self._same_layout and len(expected.places) != len(ours.places):
                        continue
                    if (error := sketch_error(expected, ours, limits.spared)) is not None:
                        limit = limits.gradient if kind == GRADIENT else limits.output
                        unspared = (sketch_error(expected, ours) or 0.0) if limits.spared else 0.0
                        yield Difference(kind, name, error, limit, partner, rank, unspared)
                        if kind == GRADIENT:
                            self._rounding = max(self._rounding, unspared)

    def _parameter_limit(self, trainer: Trainer, limits: ReplayLimits) -> float:
        """A parameter's gradient is a sum over all tokens, also over those that the other comparisons spare."""
        rounding = torch.tensor([self._rounding], dtype=torch.float64, device="cpu")
        dist.all_reduce(rounding, dist.ReduceOp.MAX, trainer.groups.control)
        return self._tolerance or max(limits.parameter, min(_MAGNIFIED * rounding.item(), _MOST_ROUNDING))

    def _compare_gradients(self, trainer: Trainer, ours: list[ShardedTensor], limit: float) -> Iterator[Difference]:
        control, rank, shapes = trainer.groups.control, trainer.groups.rank, trainer.blueprint.shapes
        theirs = [held._replace(tensor=torch.zeros(held.tensor.shape, device="cpu")) for held in ours]
        load(open_together(Path(f"{self._against}/gradients/step_0"), control), theirs, control)
        index = {name: number for number, name in enumerate(shapes)}
        squares = torch.zeros(len(index), dtype=torch.float64, device="cpu")
        for _, shard, tensor in theirs:
            squares[index[shard.name]] += sum(_square(view) for piece, view in shard.views(tensor) if piece.owned)
        dist.all_reduce(squares, group=control)
        floor = _SMALLEST_SHARE**2 * squares.max().item()
        for (_, shard, found), (*_, expected) in zip(ours, theirs, strict=True):
            difference, size, count = 0.0, 0.0, 0
            for (_, one), (_, other) in zip(shard.views(found.cpu()), shard.views(expected), strict=True):
                is_alike = torch.equal(one.isfinite(), other.isfinite())
                difference += _square(one - other) if is_alike else math.inf
                size, count = size + _square(other), count + other.numel()
            if count:
                # A shard of very small values is held against its share of the whole tensor.
                share = max(squares[index[shard.name]].item(), floor) * count / math.prod(shard.shape)
                error = relative(difference, max(size, share))
                yield Difference(PARAMETER, shard.name, error, limit, None, rank)


def _square(values: Tensor) -> float:
    """The sum of the squares of those that are finite."""
    return torch.linalg.vector_norm(values.nan_to_num(0.0, 0.0, 0.0), dtype=torch.float64).item() ** 2


def _seat(trainer: Trainer) -> dict[str, Any]:
    """Where this rank runs, and what. A GPU's index depends on the job, so its UUID names it too."""
    groups, rows = trainer.groups, trainer.step_rows.tolist()
    device = f"CPU process {os.environ.get('LOCAL_RANK', groups.rank)}"
    if groups.device.type == "cuda":
        device = f"{groups.device}, GPU-{torch.cuda.get_device_properties(groups.device).uuid}"
    place = {"rank": groups.rank, "name": groups.topology.describe(groups.rank), "host": host_name(), "device": device}
    pipeline = list(groups.topology.group_of(LAYER_AXIS, groups.rank))
    return place | {"rows": rows, "stage": groups.at[LAYER_AXIS], "pipeline": pipeline}
