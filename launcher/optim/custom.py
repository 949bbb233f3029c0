"""The optimizer that `optim._target_` names, and the trial that shows whether a layout would change its result."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.config.schema.train import OptimConfig
from launcher.config.targets import blaming, find_target
from launcher.errors import Problem, RequestError

_KEY = "optim._target_"
_ELEMENTWISE = "use one that updates each element on its own, as AdamW, Lion, RMSprop and Adagrad do"
_ANY_SHAPE = f"check optim.args. It must run on CPU tensors of any shape, so {_ELEMENTWISE}"
_OUR_SLOTS = {"weight", "buffer", "grad"}
# Large enough for the optimizers that factor or quantise their state only past some size.
_TRIAL_SHAPES = ((160, 144), (144,), (3, 5, 7))
_TRIAL_STEPS, _TRIAL_TOLERANCE = 12, 1e-4


def build_target(optim: OptimConfig, parameters: Iterable[Tensor]) -> Optimizer:
    """The user's optimizer, as they would make it in one process."""
    defaults = OptimConfig()
    given = {key: getattr(optim, key) for key in ("weight_decay", "betas", "eps", "momentum")}
    options = {key: value for key, value in given.items() if value != getattr(defaults, key)}
    return find_target(_KEY, str(optim._target_))(list(parameters), **options | optim.args | {"lr": optim.lr})


class CustomOptimizer(Optimizer):
    """Stands between an engine and the user's optimizer, whose state has to exist before its first step.

    A step on a stand-in parameter shows what that state is. `state` holds its tensors, and `scalars` the rest,
    which is alike for all parameters. The user's optimizer is made at the first step, on the weights as they are by
    then, so it starts as it would alone.
    """

    def __init__(self, optim: OptimConfig, weights: list[Tensor]) -> None:
        super().__init__([{"params": weights}], {"lr": optim.lr})
        self._optim = optim
        self._inner: Optimizer | None = None

    def create_state(self, weights: list[Tensor]) -> None:
        self._stand_in = nn.Parameter(torch.ones(3, device=weights[0].device if weights else "cpu"))
        self._stand_in.grad = torch.ones_like(self._stand_in)
        # DeepSpeed changes `param_groups`, and some optimizers change the tensors that they are given.
        self._aliases = {weight: nn.Parameter(weight.detach()) for weight in weights if weight.numel()}
        sample = build_target(self._optim, [self._stand_in])
        self._settings = _plain(sample.param_groups[0])
        with torch.no_grad():
            sample.step()
        self._sample = sample.state[self._stand_in]
        self.slots = [slot for slot, value in self._sample.items() if getattr(value, "shape", None) == (3,)]
        for weight in weights:
            self.state[weight] = {slot: torch.zeros_like(weight, dtype=self._sample[slot].dtype) for slot in self.slots}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        inner = self._inner = self._inner or self._build()
        for group in inner.param_groups:
            group["lr"] = self.param_groups[0]["lr"]
        self._stand_in.fill_(1)
        self._stand_in.grad = torch.ones_like(self._stand_in)
        for weight, alias in self._aliases.items():
            alias.grad = weight.grad
        inner.step()
        for weight, alias in self._aliases.items():
            alias.grad = None
            if alias.data_ptr() != weight.data_ptr():  # It assigned to `.data`.
                alias.data = weight.copy_(alias).detach()
            self.state[weight] = {slot: inner.state[alias][slot] for slot in self.slots}

    def scalars(self) -> dict[str, Any] | None:
        """The numbers that the optimizer keeps beside its tensors, as JSON. None before its first step."""
        if self._inner is None:
            return None
        group = _plain(self._inner.param_groups[0])
        moved = {key: value for key, value in group.items() if key != "lr" and value != self._settings.get(key)}
        return {"state": _plain(self._inner.state[self._stand_in]), "group": moved}

    def restore(self, scalars: dict[str, Any] | None) -> None:
        """Continue from `scalars` and from the values that the tensors of `state` now have; with None, start anew."""
        self._inner = None
        if scalars is None:
            return
        inner = self._inner = self._build()
        for group in inner.param_groups:
            group.update({key: _like(group.get(key), value) for key, value in scalars["group"].items()})
        tensors = {alias: self.state[weight] for weight, alias in self._aliases.items()}
        tensors[self._stand_in] = {slot: self._sample[slot].clone() for slot in self.slots}
        for alias, slots in tensors.items():
            numbers = {key: _like(self._sample.get(key), value) for key, value in scalars["state"].items()}
            inner.state[alias] = slots | numbers

    def _build(self) -> Optimizer:
        return build_target(self._optim, [*self._aliases.values(), self._stand_in])


def optimizer_slots(optim: OptimConfig) -> set[str]:
    """The names of the tensors that the optimizer keeps for each parameter."""
    if optim._target_:
        with blaming(_KEY, _ANY_SHAPE):
            return set(_wrapped(optim, []).slots)
    return {"exp_avg", "exp_avg_sq"} if optim.name == "adamw" else {"momentum_buffer"} if optim.momentum else set()


def optimizer_problems(optim: OptimConfig) -> Iterator[Problem]:
    """Train a few tensors whole, then in flat pieces as ranks would hold them, and then with a resume on the way."""
    if not optim._target_:
        if optim.args:
            yield Problem("optim.args", f"is for {_KEY}, which is not set", "set it, or use the keys of optim")
        return
    if "lr" in optim.args:
        yield Problem("optim.args.lr", "the schedule sets the rate at every step", "use optim.lr")
    # A run's rate may be so low that the updates would drown in the rounding of the weights.
    optim, name = replace(optim, lr=max(optim.lr, 1e-3)), optim._target_
    try:
        with blaming(_KEY, _ANY_SHAPE):
            whole, in_pieces = _train_whole(optim), _train_in_pieces(optim, resume=False)
        if not _agree(in_pieces, whole):
            cause = f"{name} gives other weights when a tensor is cut into pieces, so the layout would change the run"
            yield Problem(_KEY, cause, _ELEMENTWISE)
            return
        fix = "keep its state in `self.state[p]`, as numbers and tensors shaped like p, all made in the first step"
        with blaming(_KEY, fix):
            resumed = _train_in_pieces(optim, resume=True)
        if not _agree(resumed, whole):
            yield Problem(_KEY, f"{name} has state that a checkpoint would lose", fix)
        elif taken := optimizer_slots(optim) & _OUR_SLOTS:
            yield Problem(_KEY, f"{name} calls its state {min(taken)!r}, as checkpoints call the model's", "rename it")
    except RequestError as error:
        yield from error.problems


def _trial_values(step: int) -> list[Tensor]:
    """Step 0's are the weights. The others are gradients, whose sizes vary enough to meet any clipping."""
    generator = torch.Generator().manual_seed(step)
    scale = 10.0 ** (step % 4 - 2) if step else 0.02
    return [scale * number * torch.randn(shape, generator=generator) for number, shape in enumerate(_TRIAL_SHAPES, 1)]


def _train_whole(optim: OptimConfig) -> list[Tensor]:
    weights: list[Tensor] = [nn.Parameter(values) for values in _trial_values(0)]
    optimizer = build_target(optim, weights)
    for step in range(1, _TRIAL_STEPS + 1):
        for weight, grad in zip(weights, _trial_values(step), strict=True):
            weight.grad = grad
        optimizer.step()
    return [weight.detach() for weight in weights]


def _train_in_pieces(optim: OptimConfig, resume: bool) -> list[Tensor]:
    whole = _trial_values(0)
    for rank in range(2):
        weights = _pieces(whole, rank)
        optimizer = _wrapped(optim, weights)
        for step in range(1, _TRIAL_STEPS + 1):
            if resume and step in (2, _TRIAL_STEPS // 2 + 2):
                saved, optimizer = optimizer, _wrapped(optim, weights)
                for weight in weights:
                    for slot, tensor in optimizer.state[weight].items():
                        tensor.copy_(saved.state[weight][slot])
                optimizer.restore(saved.scalars())
            for weight, grad in zip(weights, _pieces(_trial_values(step), rank), strict=True):
                weight.grad = grad
            optimizer.step()
    return whole


def _pieces(tensors: list[Tensor], rank: int) -> list[Tensor]:
    return [tensor.view(-1).tensor_split([tensor.numel() // 3])[rank] for tensor in tensors]


def _wrapped(optim: OptimConfig, weights: list[Tensor]) -> CustomOptimizer:
    optimizer = CustomOptimizer(optim, weights)
    optimizer.create_state(weights)
    return optimizer


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    triples = zip(actual, expected, _trial_values(0), strict=True)
    return all((got - want).norm() <= _TRIAL_TOLERANCE * (want - start).norm() for got, want, start in triples)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that are one number, or None."""
    numbers = {key: value.item() for key, value in values.items() if isinstance(value, Tensor) and value.numel() == 1}
    return numbers | {key: value for key, value in values.items() if value is None or isinstance(value, int | float)}


def _like(sample: Any, number: Any) -> Any:
    return torch.full_like(sample, number) if isinstance(sample, Tensor) else number
