"""A rank's model on its way through the plugins."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from launcher.comm.groups import Groups
from launcher.config import Config
from launcher.models.analysis.behaviour import fixed_rope_length
from launcher.models.blueprint import Blueprint
from launcher.models.hooks import map_input
from launcher.models.layout import recomputed_layers, stays_fp32
from launcher.objectives.loss import make_loss
from launcher.shards import Shard
from launcher.training.batch import Batch, TokenShare
from launcher.training.engine import Engine, GradientSync, TorchEngine
from launcher.training.replicas import Replicas
from launcher.training.task import Task

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(precision: str, device_type: str) -> torch.dtype:
    return _DTYPES.get(precision, torch.bfloat16 if device_type == "cuda" else torch.float32)


class Job:
    """Plugins cut the model while its parameters are on the meta device, and replace the steps that they must."""

    def __init__(self, config: Config, groups: Groups, blueprint: Blueprint) -> None:
        self.config, self.groups, self.blueprint = config, groups, blueprint
        self.dtype = compute_dtype(config.train.precision, groups.device.type)
        self.model = blueprint.model
        loss = make_loss(config.loss, has_ignored=False, device=groups.device)
        self.task = Task(blueprint, groups.device, loss)
        if not blueprint.trace.reads_tokens:
            map_input(self.model, lambda inputs: inputs.to(self.dtype))
        self.layers: list[nn.Module] = [self.model.get_submodule(name) for name in blueprint.parts.layers]
        """All layers, also those that other ranks run."""
        self.stages: list[list[nn.Module]] = [self.layers]
        """The layers of each pipeline stage on this rank."""
        self.shards = {name: Shard.whole(name, shape) for name, shape in blueprint.shapes.items()}
        """What this rank holds of each tensor, before it is shared out over the data axes."""
        again = recomputed_layers(blueprint.cuts(), config.parallel, config.train.recompute)
        self.recomputed = [name for index, name in enumerate(blueprint.parts.layers) if index in again]
        """The names of the layers that run again in the backward pass."""
        # Padding is left out unless the model would notice.
        notices = blueprint.trace.changed_buffers or config.data.seq_len > fixed_rope_length(self.model)
        self.tokens = TokenShare(trims=not notices)

        self.run_microbatches: Callable[[list[Batch], GradientSync], None] = self._one_by_one
        self.run_forward: Callable[[list[Batch]], None] = self._forward_one_by_one
        self.make_sync: Callable[[Job], GradientSync] = Replicas
        self.make_engine: Callable[[Job], Engine] = TorchEngine

        self._homes: dict[str, list[tuple[nn.Module, str]]] = defaultdict(list)
        for name in (*blueprint.shapes, *blueprint.aliases):
            module, _, attribute = name.rpartition(".")
            self._homes[blueprint.aliases.get(name, name)].append((self.model.get_submodule(module), attribute))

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

    def forget_removed(self) -> None:
        """Stop holding the tensors of modules that a plugin has taken out of the model."""
        present = set(self.model.modules())
        for name in list(self.shards):
            self._homes[name] = [home for home in self._homes[name] if home[0] in present]
            if not self._homes[name]:
                del self.shards[name]

    def dtype_of(self, name: str) -> torch.dtype:
        """What a parameter is computed with: the run's type, unless the model's class keeps it in fp32."""
        return torch.float32 if stays_fp32(self.blueprint.cuts()["tensors"][name], self.dtype) else self.dtype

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
