"""One rank's share of a model: cut by the plugins, held by an engine, and run forward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.checkpoint.tiling import slabs
from launcher.comm.collectives import all_reduce
from launcher.comm.groups import Groups
from launcher.config import Config
from launcher.data import Samples
from launcher.models.blueprint import Blueprint
from launcher.objectives.base import Objective
from launcher.objectives.outputs import Outputs, Rows
from launcher.plugin import Plugin, plugins_for
from launcher.shards import ShardedTensor
from launcher.shards.layout import RankLayout
from launcher.topology import Degrees
from launcher.topology.axes import LAYER_AXIS
from launcher.training.batch import Batch, real_rows
from launcher.training.job import Job
from launcher.training.layers import prepare_model

# Initial values are made so many at a time, since a table may take most of the host's memory by itself.
_INITIAL_ELEMENTS = 2**26


class RankModel:
    """Its weights are zeros until `fill_weights` or a checkpoint gives them values."""

    def __init__(
        self,
        config: Config,
        groups: Groups,
        blueprint: Blueprint,
        degrees: Degrees,
        plugins: Sequence[Plugin] | None = None,
    ) -> None:
        self.config, self.groups, self.blueprint = config, groups, blueprint
        plugins = plugins_for(config, degrees) if plugins is None else plugins
        layout = RankLayout(blueprint.plan, config, degrees, groups.at, plugins, groups.device.type)
        self.job = job = Job(layout, groups, blueprint)
        self._router_loss = prepare_model(job)
        _move_buffers(job.model, groups.device)
        self.engine = job.make_engine(job)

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
                    for slab in slabs(piece.box, _INITIAL_ELEMENTS):
                        view[slab.within(piece.box).slices] = self.blueprint.initial_values(shard.name, slab)
        self.engine.publish()

    def state(self) -> list[ShardedTensor]:
        """Live views of the master weights, the optimizer's state and the saved buffers."""
        job = self.job
        return self.engine.state() + [
            ShardedTensor("buffer", job.layout.held(shard), job.tensor(name))
            for name, shard in job.shards.items()
            if name in self.blueprint.buffers
        ]

    def microbatches(self, samples: Samples) -> list[Batch]:
        rows = len(samples.lengths) // self.job.layout.microbatches
        starts = range(0, len(samples.lengths), rows)
        return [self.job.make_batch(samples.rows(slice(start, start + rows))) for start in starts]

    @contextmanager
    def evaluating(self, objective: Objective) -> Iterator[None]:
        """With no gradients and no dropout, and under another objective."""
        task = self.job.task
        modes, before = {module: module.training for module in task.modules()}, task.objective
        task.eval()
        task.objective = objective
        try:
            with torch.no_grad():
                yield
        finally:
            task.objective, task.sums = before, {}
            for module, training in modes.items():
                module.training = training

    def token_logprobs(self, samples: Samples) -> Tensor:
        """[rows, seq_len] on the device, for this rank's rows: 0 where a token has no label."""
        table = torch.zeros(samples.input_ids.shape, device=self.groups.device)
        with self.evaluating(_KeepLogprobs(table, real_rows(samples, 1))):
            self.engine.forward(self.microbatches(samples))
        # Only the last stage has them.
        return all_reduce(table, self.groups[LAYER_AXIS]) if self.groups.degrees.size(LAYER_AXIS) > 1 else table


class _KeepLogprobs(Objective):
    def __init__(self, table: Tensor, rows: np.ndarray) -> None:
        # Microbatches come in order, and without their empty rows.
        self._table, self._rows = table, iter(rows.tolist())

    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        logprobs = outputs.token_logprobs()
        for values in logprobs:
            self._table[next(self._rows), : len(values)] = values
        return logprobs.sum()


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    """A buffer that modules share stays one tensor, since it is loaded under only one of its names."""
    moved = {buffer: buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, moved[buffer])
