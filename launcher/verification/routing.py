"""The routers of the one process: their losses, their counts and their biases, a sequence at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from launcher.config import Config
from launcher.models.blueprint import Blueprint
from launcher.training.router import aux_weight

# Two experts whose scores are closer than this may swap places by rounding alone.
_ROUTER_TIE = 2e-6


class ReferenceRouters:
    def __init__(self, model: nn.Module, config: Config, blueprint: Blueprint) -> None:
        self._rate = config.train.router_bias_rate
        self._weights = {"router_loss": aux_weight(config, blueprint)}
        if config.train.router_z_weight:
            self._weights["router_z_loss"] = config.train.router_z_weight
        self._bias_names = blueprint.router_biases if self._rate else {}
        self.biases = {name: model.get_buffer(name) for name in self._bias_names.values()}
        """Those that balancing moves."""
        self.is_tied = False
        """Whether a token of this step could have gone to either of two experts."""
        self._calls: dict[str, list[Any]] = defaultdict(list)
        self._counts: dict[str, Tensor] = {}
        for name in blueprint.parts.routers:
            router = model.get_submodule(name)
            router.forward = partial(self._route, name, router.forward)

    def begin_step(self) -> None:
        self.is_tied = False
        self._calls.clear()
        self._counts.clear()

    def row_loss(self, rows: int, metrics: dict[str, float]) -> Tensor:
        """The weighted losses of the row that has just run, as one of `rows`. Each is also added to `metrics`."""
        layers = [self._losses(name, calls) for name, calls in self._calls.items()]
        self._calls.clear()
        total = torch.zeros(())
        if not layers:
            return total
        for name, weight in self._weights.items():
            loss = torch.stack([layer[name] for layer in layers]).mean() / rows
            metrics[name] += loss.item()
            total = total + weight * loss
        return total

    def load_metrics(self) -> dict[str, float]:
        """Where the biases follow from the counts, the counts are compared too."""
        if not self._rate or not self._counts:
            return {}
        relative = torch.cat([counts / counts.double().mean() for counts in self._counts.values()])
        return {"expert_load_max": relative.max().item(), "expert_load_min": relative.min().item()}

    def move_biases(self) -> None:
        for router, name in self._bias_names.items():
            counts = self._counts[router].double()
            self.biases[name] += self._rate * (counts.mean() - counts).sign().float()

    def _route(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A bias and groups of experts make the choice on other scores than the logits.
        with _WatchTopK(self._look_for_tie):
            output = forward(*args, **kwargs)
        self._calls[name].append(output)
        return output

    def _look_for_tie(self, scores: Tensor, k: int) -> None:
        if k < scores.shape[-1]:
            top = scores.detach().topk(k + 1).values
            largest = scores.detach().nan_to_num(neginf=0.0).abs().max()
            self.is_tied |= bool((top[..., -2] - top[..., -1] < _ROUTER_TIE * largest).any())

    def _losses(self, name: str, calls: list[Any]) -> dict[str, Tensor]:
        logits, _, chosen = (torch.cat(parts) for parts in zip(*calls, strict=True))
        experts = logits.shape[-1]
        self._look_for_tie(logits, chosen.shape[-1])
        counts = torch.bincount(chosen.flatten(), minlength=experts)
        self._counts[name] = self._counts.get(name, 0) + counts
        return {
            "router_loss": experts * (counts / len(logits) * logits.softmax(dim=-1).mean(dim=0)).sum(),
            "router_z_loss": logits.logsumexp(dim=-1).square().mean(),
        }


class _WatchTopK(TorchFunctionMode):
    def __init__(self, show: Callable[[Tensor, int], None]) -> None:
        super().__init__()
        self._show = show

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk) and args:
            self._show(args[0], result.indices.shape[-1])
        return result
