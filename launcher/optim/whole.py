"""An optimizer of the user's that needs whole tensors. Each tensor has one of its own, on the rank that owns it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.comm.groups import Groups
from launcher.compat.torch import TorchDispatchMode, read_number
from launcher.config.schema.train import OptimConfig
from launcher.errors import RunError
from launcher.optim.custom import build_target
from launcher.optim.gathering import Gathering
from launcher.optim.groups import GroupSettings
from launcher.optim.rule import Masters, UpdateRule
from launcher.shards import Shard, ShardedTensor

_GROUP = "param_group"


class StateSample:
    """What the optimizer keeps for a tensor of some shape, as a first step shows it."""

    def __init__(self, optim: OptimConfig, shape: Sequence[int]) -> None:
        with suppress(Exception), _AnyNumbers():
            self._take(optim, shape, "meta")
            return
        # Some operators need values. Then the step takes a tensor's real memory for a moment.
        self._take(optim, shape, "cpu")

    def _take(self, optim: OptimConfig, shape: Sequence[int], device: str) -> None:
        weight = nn.Parameter(torch.ones(tuple(shape), device=device))
        weight.grad = torch.ones_like(weight)
        optimizer = build_target(optim, [weight])
        before = dict(_group_of(optimizer, weight))
        with torch.no_grad():
            optimizer.step()
        # The settings that a step leaves alone come from the config, also after a resume.
        self.moving = [
            key
            for key, value in _group_of(optimizer, weight).items()
            if isinstance(value, Tensor) or (isinstance(value, int | float) and value != before.get(key))
        ]
        self.tree = _state_tree(optimizer, weight, self.moving)
        self.on_host = {
            slot
            for slot, value in _leaves(self.tree)
            if not isinstance(value, Tensor) or (not value.is_meta and (device == "meta" or value.ndim == 0))
        }
        """The slots that stay on the host wherever the weight is, as torch's counts of steps do."""
        self.slots = {slot: _as_tensor(value).to("meta") for slot, value in _leaves(self.tree)}
        self.tree = _filled(self.tree, self.slots)


class TensorOptimizer:
    """The user's optimizer for one tensor, which it sees only during a step. `slots` is all of its state."""

    def __init__(self, optim: OptimConfig, sample: StateSample, device: torch.device) -> None:
        self._optim, self._sample = optim, sample
        self.slots = {
            slot: torch.zeros(like.shape, dtype=like.dtype, device="cpu" if slot in sample.on_host else device)
            for slot, like in sample.slots.items()
        }
        self.restore(has_state=False)

    def restore(self, has_state: bool) -> None:
        """Continue from the values that `slots` now have, or start anew."""
        self._inner: Optimizer | None = None
        self._has_state = has_state

    @torch.no_grad()
    def step(self, weight: Tensor, grad: Tensor, lr: float) -> Tensor:
        """The new weight."""
        if self._inner is None:
            self._inner = self._build(weight)
        parameter = self._parameter
        parameter.data, parameter.grad = weight, grad
        for group in self._inner.param_groups:
            group["lr"] = lr
        self._inner.step()
        updated = parameter.detach()
        parameter.grad, parameter.data = None, weight.new_empty(0)

        state = _state_tree(self._inner, parameter, self._sample.moving)
        slots = {slot: _as_tensor(value) for slot, value in _leaves(state)}
        if changed := _kinds(slots) ^ _kinds(self.slots):
            cause = f"{self._optim._target_} has changed the form of its state {min(changed)[0]!r}"
            raise RunError(f"{cause}, which checkpoints cannot follow. Make all of it in the first step.")
        self.slots = slots
        return updated

    def _build(self, weight: Tensor) -> Optimizer:
        self._parameter = parameter = nn.Parameter(weight)
        inner = build_target(self._optim, [parameter])
        if self._has_state:
            state = _filled(self._sample.tree, self.slots)
            _group_of(inner, parameter).update(state.pop(_GROUP))
            inner.state[parameter] = state
        return inner


class WholeTensorRule(UpdateRule):
    """The owner gathers a tensor's weight and gradient, and sends the new weight back. Only it has the state."""

    def __init__(
        self,
        optim: OptimConfig,
        settings: dict[str, GroupSettings],
        masters: Masters,
        shapes: dict[str, tuple[int, ...]],
        groups: Groups,
        device: torch.device,
    ) -> None:
        self._settings, self._device, self._has_stepped = settings, device, False
        self._weights = {name: weight for name, (_, weight) in masters.items()}
        shards = {name: shard for name, (shard, _) in masters.items()}
        self._gathering = Gathering(shards, shapes, set(), lambda whole: whole.box.numel, groups)
        owned = {whole.name: settings[whole.name] for turn in self._gathering.rounds for whole in turn.owned}
        self._optimizers = {
            name: TensorOptimizer(settings[name].applied_to(optim), sample, device)
            for name, sample in state_samples(optim, owned, shapes).items()
        }

    def step(self, lr: float) -> None:
        grads = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        for turn in self._gathering.rounds:
            weights = self._gathering.gather(turn, self._weights, torch.float32, self._device)
            for whole, grad in self._gathering.gather(turn, grads, torch.float32, self._device).items():
                rate = lr * self._settings[whole.name].lr_scale
                weights[whole] = self._optimizers[whole.name].step(weights[whole], grad, rate)
            for _, piece, values in self._gathering.hand_back(turn, weights, self._weights, torch.float32):
                piece.copy_(values)
        self._has_stepped = True

    def state(self) -> list[ShardedTensor]:
        held = []
        for name, optimizer in self._optimizers.items():
            optimizer.slots = {slot: tensor.contiguous() for slot, tensor in optimizer.slots.items()}
            held += [ShardedTensor(slot, Shard.whole(name, one.shape), one) for slot, one in optimizer.slots.items()]
        return held

    def scalars(self) -> dict[str, Any] | None:
        """Its numbers differ from tensor to tensor, so they are slots too. This says only that there is a state."""
        return {"state": {}, "group": {}} if self._has_stepped else None

    def restore(self, steps: int, scalars: dict[str, Any] | None) -> None:
        self._has_stepped = scalars is not None
        for optimizer in self._optimizers.values():
            optimizer.restore(self._has_stepped)


def state_samples(
    optim: OptimConfig, settings: dict[str, GroupSettings], shapes: dict[str, tuple[int, ...]]
) -> dict[str, StateSample]:
    kinds = {(own, shapes[name]) for name, own in settings.items()}
    samples = {(own, shape): StateSample(own.applied_to(optim), shape) for own, shape in kinds}
    return {name: samples[own, shapes[name]] for name, own in settings.items()}


class _AnyNumbers(TorchDispatchMode):
    """Lets `.item()` read a tensor that has no values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is read_number and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        return func(*args, **(kwargs or {}))


def _group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    return next(group for group in optimizer.param_groups if any(one is weight for one in group["params"]))


def _state_tree(optimizer: Optimizer, weight: Tensor, moving: list[str]) -> dict[str, Any]:
    group = _group_of(optimizer, weight)
    return {**optimizer.state[weight], _GROUP: {key: group[key] for key in moving}}


def _children(tree: Any) -> list[tuple[Any, Any]]:
    if type(tree) in (list, tuple):
        return list(enumerate(tree))
    return list(tree.items()) if isinstance(tree, dict) else []


def _leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in nested dicts and lists, under dotted names."""
    if isinstance(tree, Tensor | int | float):
        yield path, tree
    for key, child in _children(tree):
        yield from _leaves(child, f"{path}.{key}".lstrip("."))


def _filled(tree: Any, slots: dict[str, Tensor], path: str = "") -> Any:
    """A tree of the same form, with the values of `slots`. A slot with no values leaves a number as it is."""
    if isinstance(tree, Tensor):
        return slots[path]
    if isinstance(tree, int | float):
        number = tree if slots[path].is_meta else slots[path].item()
        return type(tree)(number) if float(number).is_integer() else number
    children = {key: _filled(child, slots, f"{path}.{key}".lstrip(".")) for key, child in _children(tree)}
    if type(tree) in (list, tuple):
        return type(tree)(children.values())
    return children if isinstance(tree, dict) else tree


def _as_tensor(value: Any) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _kinds(slots: dict[str, Tensor]) -> set[tuple[str, str]]:
    return {(slot, f"{tensor.dtype} {tensor.shape}") for slot, tensor in slots.items()}
