"""The bias with which a router shifts its choice of experts, found by trying it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.analysis.trace import Trace


def find_router_bias(model: nn.Module, trace: Trace, router: str) -> str | None:
    """The name of a saved buffer, in the router or beside it, whose entry for an expert draws the tokens to it."""
    home, experts = router.rpartition(".")[0], trace.calls[router][0].output.shape[-1]
    if home not in trace.calls:
        return None
    block = model.get_submodule(home)
    saved = block.state_dict().keys()
    for name, buffer in block.named_buffers():
        if name not in saved or not buffer.is_floating_point() or buffer.shape != (experts,):
            continue
        if all(_draws_tokens(model, trace, router, name, expert) for expert in (0, experts // 2, experts - 1)):
            return f"{home}.{name}".lstrip(".")
    return None


class _Routed(Exception):
    """Leaves the block once its router has chosen."""


@torch.no_grad()
def _draws_tokens(model: nn.Module, trace: Trace, router: str, buffer: str, expert: int) -> bool:
    """Whether the expert is chosen when its entry is high, and not when it is low. Zero weights favour none."""
    home = router.rpartition(".")[0]
    block, call, choices = model.get_submodule(home), trace.calls[home][0], []

    def leave(module: nn.Module, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
        choices.append((output[2] == expert).any(dim=-1))
        raise _Routed

    def fresh(value: Any) -> Any:
        return torch.zeros(value.shape, dtype=value.dtype) if isinstance(value, Tensor) else value

    weights = {name: torch.zeros(()).expand(weight.shape) for name, weight in block.named_parameters()}
    for shift in (1.0, -1.0):
        bias = torch.zeros(block.get_buffer(buffer).shape)
        bias[expert] = shift
        args = tuple(map(fresh, call.args[: len(call.args) - len(call.kwargs)]))
        kwargs = {name: fresh(value) for name, value in call.kwargs.items()}
        hook = model.get_submodule(router).register_forward_hook(leave)
        with hook, torch.random.fork_rng(devices=[]), suppress(_Routed):
            torch.func.functional_call(block, weights | {buffer: bias}, args, kwargs)
    raised, lowered = choices
    return bool(raised.all() and not lowered.any())
