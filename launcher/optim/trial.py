"""The trial that shows how an optimizer of the user's can be run so that no layout changes its result."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from launcher.config.schema.train import OptimConfig
from launcher.config.targets import blaming
from launcher.errors import Problem, RequestError
from launcher.optim.custom import TARGET_KEY, CustomOptimizer, build_target
from launcher.optim.groups import GroupSettings
from launcher.optim.whole import StateSample, TensorOptimizer

ANY_SHAPE = "check optim.args. It must run on CPU tensors of any shape, with no closure"
_KEEP_STATE = "keep its state in `self.state[p]`, as numbers and tensors that are all made in the first step"
_OUR_SLOTS = {"weight", "buffer", "grad"}
# Large enough for the optimizers that factor or quantise their state only past some size.
_SHAPES = ((160, 144), (144,), (3, 5, 7))
_STEPS, _TOLERANCE = 12, 1e-4
_RESUMES = (2, _STEPS // 2 + 2)
_elementwise: dict[str, bool] = {}


def is_elementwise(optim: OptimConfig) -> bool:
    """Whether it gives the same weights on flat pieces of tensors, as ranks hold them. If not, it gets them whole."""
    key = repr(optim := _for_trial(optim))
    if key not in _elementwise:
        _elementwise[key] = False
        with suppress(Exception):  # One that needs rows may fail on a flat piece.
            _elementwise[key] = _agree(_train_in_pieces(optim, resume=False), _train_together(optim))
    return _elementwise[key]


def optimizer_problems(optim: OptimConfig) -> Iterator[Problem]:
    """Train a few tensors as one process would, then as the ranks would, and then with resumes on the way."""
    if not optim._target_:
        if optim.args:
            yield Problem("optim.args", f"is for {TARGET_KEY}, which is not set", "set it, or use the keys of optim")
        return
    if "lr" in optim.args:
        yield Problem("optim.args.lr", "the schedule sets the rate at every step", "use optim.lr")
    # A decay may switch on what needs whole tensors, as it does the trust ratio of some.
    decays = {None: TARGET_KEY, 0.0: "optim.decay"} if optim.decay == "matrices" else {None: TARGET_KEY}
    for index, group in enumerate(optim.groups):
        decays.setdefault(group.get("weight_decay"), f"optim.groups[{index}].weight_decay")
    try:
        for decay, key in decays.items():
            variant = _for_trial(GroupSettings(weight_decay=decay).applied_to(optim))
            with blaming(key, _fix_for(optim) if decay is None else "use an optimizer that takes a weight_decay"):
                expected = _train_together(variant)
            _check(variant, expected)
    except RequestError as error:
        yield from error.problems


def _fix_for(optim: OptimConfig) -> str:
    if str(optim._target_).endswith(".Muon"):
        return "use optim=muon, which leaves all that is not a matrix to AdamW"
    return ANY_SHAPE


def _check(optim: OptimConfig, expected: list[Tensor]) -> None:
    name = optim._target_
    train: Callable[..., list[Tensor]] = _train_in_pieces if is_elementwise(optim) else _train_each_alone
    with blaming(TARGET_KEY, _KEEP_STATE):
        if not _agree(train(optim, resume=False), expected):
            cause = f"{name} updates a tensor differently when others are beside it, so the layout would change the run"
            fix = "use one that treats each tensor on its own and draws no random numbers; clip with train.clip_norm"
            raise RequestError(Problem(TARGET_KEY, cause, fix))
        if not _agree(train(optim, resume=True), expected):
            raise RequestError(Problem(TARGET_KEY, f"{name} has state that a checkpoint would lose", _KEEP_STATE))
        if taken := _OUR_SLOTS.intersection(slot for shape in _SHAPES for slot in StateSample(optim, shape).slots):
            cause = f"{name} calls its state {min(taken)!r}, as checkpoints call the model's"
            raise RequestError(Problem(TARGET_KEY, cause, "rename it"))


def _for_trial(optim: OptimConfig) -> OptimConfig:
    """A run's rate may be so low that the updates would drown in the rounding of the weights."""
    return replace(optim, lr=max(optim.lr, 1e-3))


def _values(step: int) -> list[Tensor]:
    """Step 0's are the weights. The others are gradients, whose sizes vary enough to meet any clipping."""
    generator = torch.Generator().manual_seed(step)
    scale = 10.0 ** (step % 4 - 2) if step else 0.02
    return [scale * number * torch.randn(shape, generator=generator) for number, shape in enumerate(_SHAPES, 1)]


def _train_together(optim: OptimConfig) -> list[Tensor]:
    weights: list[Tensor] = [nn.Parameter(values) for values in _values(0)]
    optimizer = build_target(optim, weights)
    for step in range(1, _STEPS + 1):
        for weight, grad in zip(weights, _values(step), strict=True):
            weight.grad = grad
        for group in optimizer.param_groups:
            group["lr"] = optim.lr
        optimizer.step()
    return [weight.detach() for weight in weights]


def _train_in_pieces(optim: OptimConfig, resume: bool) -> list[Tensor]:
    whole = _values(0)
    for rank in range(2):
        weights = _pieces(whole, rank)
        optimizer = CustomOptimizer(optim, weights)
        for step in range(1, _STEPS + 1):
            if resume and step in _RESUMES:
                saved, optimizer = optimizer, CustomOptimizer(optim, weights)
                for weight in weights:
                    for slot, tensor in optimizer.state[weight].items():
                        tensor.copy_(saved.state[weight][slot])
                optimizer.restore(saved.scalars())
            for weight, grad in zip(weights, _pieces(_values(step), rank), strict=True):
                weight.grad = grad
            optimizer.step(optim.lr)
    return whole


def _train_each_alone(optim: OptimConfig, resume: bool) -> list[Tensor]:
    weights, grads = _values(0), [_values(step) for step in range(1, _STEPS + 1)]
    for index, weight in enumerate(weights):
        sample = StateSample(optim, weight.shape)
        optimizer = TensorOptimizer(optim, sample, weight.device)
        for step, its_grads in enumerate(grads, 1):
            if resume and step in _RESUMES:
                saved, optimizer = optimizer, TensorOptimizer(optim, sample, weight.device)
                for slot, tensor in optimizer.slots.items():
                    tensor.copy_(saved.slots[slot])
                optimizer.restore(has_state=True)
            weight.copy_(optimizer.step(weight.clone(), its_grads[index], optim.lr))
    return weights


def _pieces(tensors: list[Tensor], rank: int) -> list[Tensor]:
    return [tensor.view(-1).tensor_split([tensor.numel() // 3])[rank] for tensor in tensors]


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    triples = zip(actual, expected, _values(0), strict=True)
    return all((got - want).norm() <= _TOLERANCE * (want - start).norm() for got, want, start in triples)
