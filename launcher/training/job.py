"""A rank's model on its way through the plugins."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from launcher.comm.groups import Groups
from launcher.data import Samples
from launcher.models.blueprint import Blueprint
from launcher.models.exact_draws import ExactDraws
from launcher.shards import Shard
from launcher.shards.layout import RankLayout
from launcher.training.batch import Batch, make_batch
from launcher.training.dropout import batch_keys
from launcher.training.engine import Engine, GradientSync, TorchEngine
from launcher.training.joining import make_joined_batch
from launcher.training.keyword_batch import make_keyword_batch
from launcher.training.loss import make_loss
from launcher.training.replicas import Replicas
from launcher.training.task import Task


class Job:
    """Plugins cut the model while its parameters are on the meta device, and replace the steps that they must."""

    def __init__(self, layout: RankLayout, groups: Groups, blueprint: Blueprint) -> None:
        self.layout, self.config, self.groups, self.blueprint = layout, layout.config, groups, blueprint
        self.dtype: torch.dtype = getattr(torch, layout.dtype)
        self.model = blueprint.model
        loss = make_loss(self.config.loss, has_ignored=False, device=groups.device, labels=blueprint.labels)
        self.task = Task(blueprint, groups.device, loss, layout.leaves_forward_early)
        self.task.sequence_groups = [groups[axis] for axis in layout.tokens.axes]
        self.task.reports_loss = not any(groups.at[axis] for axis in layout.whole_row_axes)
        self.layers: list[nn.Module] = [self.model.get_submodule(name) for name in blueprint.parts.layers]
        """All layers, also those that other ranks run."""
        spans = (layout.stage_layers[stage] for stage in layout.stages)
        self.stages = [self.layers[span.start : span.stop] for span in spans]
        """The layers of each pipeline stage on this rank."""
        names = [name for name in blueprint.shapes if name not in blueprint.apart]
        self.shards = {name: Shard.whole(name, blueprint.shapes[name]) for name in names}
        """What this rank computes with, as the plugins so far have cut it."""
        self.recomputed = [name for index, name in enumerate(blueprint.parts.layers) if index in layout.recomputed]
        """The names of the layers that run again in the backward pass."""
        # Padding is left out unless the model would notice.
        notices = blueprint.trace.changed_buffers or self.config.data.seq_len > blueprint.fixed_rope_length
        self.tokens = replace(layout.tokens, trims=not notices)
        self.exact_draws: ExactDraws | None = None
        """None unless the model has dropout, and that is exact."""

        # A plugin may replace each of these four. A second one must call what the first has put there.
        self.run_microbatches: Callable[[list[Batch], GradientSync], None] = self._one_by_one
        self.run_forward: Callable[[list[Batch]], None] = self._forward_one_by_one
        self.make_sync: Callable[[Job], GradientSync] = Replicas
        self.make_engine: Callable[[Job], Engine] = TorchEngine
        self.gradient_hooks: list[Callable[[list[Shard], list[Tensor]], None]] = []
        """They may change a step's gradients, after the sum over the data axes and ahead of the norm."""
        self.first_step_advice: str | None = None
        """What to tell the user if the very first loss is not finite."""

        self._homes: dict[str, list[tuple[nn.Module, str]]] = defaultdict(list)
        for name in (*names, *blueprint.aliases):
            module, _, attribute = name.rpartition(".")
            self._homes[blueprint.aliases.get(name, name)].append((self.model.get_submodule(module), attribute))

    def make_batch(self, samples: Samples) -> Batch:
        if self.blueprint.inputs is None:
            make = make_joined_batch if self.tokens.longest_joined else make_batch
            return make(samples, self.tokens, self.groups.device)
        return make_keyword_batch(samples, self.blueprint, self.tokens, self.groups.device, self.dtype)

    def with_keys(self, batch: Batch, step: int, rows: Sequence[int]) -> Batch:
        """For training on `rows` of the step's global batch."""
        if self.exact_draws is None:
            return batch
        length = batch.length if self.blueprint.labels is None else None
        return replace(batch, keys=batch_keys(self.config.train.seed, step, rows, length, self.tokens, self.groups))

    def tensor(self, name: str) -> Tensor:
        """The parameter or buffer that is stored as `name`."""
        return getattr(*self._homes[name][0])

    def parameter_names(self, modules: Iterable[nn.Module] | None = None) -> list[str]:
        """The names of this rank's parameters, or of those inside `modules`."""
        names = [name for name in self.shards if name not in self.blueprint.buffers]
        if modules is None:
            return names
        inside = {part for module in modules for part in module.modules()}
        return [name for name in names if self._homes[name][0][0] in inside]

    def keep(self, name: str, shard: Shard | None) -> None:
        """Hold only `shard` of a tensor; with None, take the tensor out of the model."""
        if shard is None:
            del self.shards[name]
            self._put(name, None)
            return
        self.shards[name] = shard
        if (old := self.tensor(name)).shape != shard.local_shape:
            self._put(name, nn.Parameter(old.new_empty(shard.local_shape), old.requires_grad))

    def drop_unheld(self) -> None:
        """Make the model and `shards` agree, after a plugin has taken something out of either."""
        present = set(self.model.modules())
        for name, homes in self._homes.items():
            homes[:] = [home for home in homes if home[0] in present]
            if not homes:
                self.shards.pop(name, None)
            elif name not in self.shards:
                self._put(name, None)

    def dtype_of(self, name: str) -> torch.dtype:
        return getattr(torch, self.layout.dtype_of(name))

    def allocate(self, names: Iterable[str], empty: bool = False) -> None:
        """Give parameters their type and their device. They are zeros, or if `empty` have no memory yet."""
        for name in names:
            old = self.tensor(name)
            zeros = torch.zeros(() if empty else old.shape, dtype=self.dtype_of(name), device=self.groups.device)
            self._put(name, nn.Parameter(zeros.expand(old.shape) if empty else zeros, old.requires_grad))

    def _put(self, name: str, parameter: nn.Parameter | None) -> None:
        for module, attribute in self._homes[name]:
            setattr(module, attribute, parameter)

    def _one_by_one(self, batches: list[Batch], sync: GradientSync) -> None:
        for batch in batches:
            self.task.batch = batch
            loss = self.task()
            sync.before_backward(0, last=batch is batches[-1])
            loss.backward()
            sync.after_backward(0)

    def _forward_one_by_one(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.task.batch = batch
            self.task()
