"""The one process: the model as transformers builds it, one document at a time, with no padding and no plugin."""

import copy
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.data import IGNORED, Samples, open_dataset
from launcher.models.building import build_model
from launcher.models.lora import add_adapters, plain_name
from launcher.models.patterns import PlanPatterns
from launcher.optim.optimizer import learning_rate
from launcher.shards import Box
from launcher.training.loss import make_loss
from launcher.verification.optimizers import PlainOptimizers
from launcher.verification.published import load_published
from launcher.verification.recording import comparable_modules, watch_modules
from launcher.verification.trial import Trial

# Two experts whose scores are closer than this may swap places by rounding alone.
_ROUTER_TIE = 2e-6


class Reference:
    def __init__(self, trial: Trial) -> None:
        self._config, self._blueprint = config, blueprint = trial.config, trial.blueprint
        published = load_published(trial)
        self.model, loaded = published or (build_model(config.model, copy.deepcopy(blueprint.hf_config)), set())
        PlanPatterns(config.model.plan, self.model, blueprint.hf_config.model_type)
        if blueprint.adapted:
            add_adapters(self.model, config.model.lora, blueprint.adapted)
        self.model.train(not blueprint.randomness)
        self._loss = make_loss(config.loss, blueprint.trace.reads_tokens)
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())
        self._trained = {name: one for name, one in self.parameters.items() if name not in blueprint.frozen}
        for name, parameter in self.parameters.items():
            parameter.requires_grad = name in self._trained
        self._dataset = open_dataset(config, blueprint.vocab_size)
        self._fill(loaded)
        self._optimizers = PlainOptimizers(config, blueprint, self._trained)
        self.router_is_tied = False
        """Whether a token of the last step could have gone to either of two experts."""
        self._routed: dict[str, list[Any]] = defaultdict(list)
        for name in blueprint.parts.routers:
            self.model.get_submodule(name).register_forward_hook(
                lambda module, args, output, name=name: self._routed[name].append(output)
            )
        self._place = (0, 0)

    def gradients(self, step: int) -> tuple[dict[str, float], dict[str, Tensor]]:
        """The metrics and the gradients of a step, at the present weights."""
        size, chosen = self._config.train.global_batch, self._config.train.router_aux_weight
        weight = (
            getattr(self._blueprint.hf_config.get_text_config(), "router_aux_loss_coef", 0.0)
            if chosen is None
            else chosen
        )
        samples = self._dataset.take((step - 1) * size, size)
        targets = samples.labels[:, 1:] if self._blueprint.trace.reads_tokens else samples.labels
        predicted = max(1, int((targets != IGNORED).sum()))
        metrics: dict[str, float] = defaultdict(float)
        self.model.zero_grad()
        self.router_is_tied = False
        for row in np.flatnonzero(samples.lengths):
            self._routed.clear()
            loss = self._summed_loss(samples, int(row)) / predicted
            metrics["loss"] += loss.item()
            if self._routed:
                balance = torch.stack([self._balance(calls) for calls in self._routed.values()]).mean() / size
                metrics["router_loss"] += balance.item()
                loss = loss + weight * balance
            loss.backward()
        grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self._trained.items()}
        return metrics | {"grad_norm": norm_of(grads)}, grads

    def update(self, step: int, grads: dict[str, Tensor], norm: float) -> None:
        """`norm` is the ranks' own, since Muon would magnify the last bit in which two clipped gradients differ."""
        clip = self._config.train.clip_norm
        factor = min(1.0, clip / (norm + 1e-6)) if clip else 1.0
        for name, grad in grads.items():
            self.parameters[name].grad = grad * factor
        self._optimizers.step(learning_rate(self._config, step))

    @torch.no_grad()
    def adopt(self, weights: dict[str, Tensor]) -> None:
        for name, values in weights.items():
            self.parameters[name].copy_(values)

    def activations(self, step: int) -> dict[tuple[str, str], Tensor]:
        """Each comparable module's output and its gradient, as [rows, tokens, width] with NaN on padding."""
        seen: dict[tuple[str, str], Tensor] = {}
        shape = (self._config.train.global_batch, self._config.data.seq_len)

        def keep(name: str) -> Callable[[str, Tensor], None]:
            row, start = self._place

            def show(kind: str, values: Tensor) -> None:
                if (name, kind) not in seen:
                    seen[name, kind] = torch.full((*shape, values.shape[-1]), torch.nan)
                seen[name, kind][row, start : start + values.shape[1]] = values[0]

            return show

        watch_modules({name: self.model.get_submodule(name) for name in comparable_modules(self._blueprint)}, keep)
        self.gradients(step)
        return seen

    def _summed_loss(self, samples: Samples, row: int) -> Tensor:
        if not self._blueprint.trace.reads_tokens:
            inputs, target = (torch.tensor(array[row : row + 1]) for array in (samples.input_ids, samples.labels))
            return self._loss(self.model(input_ids=inputs).logits, target)
        length = int(samples.lengths[row])
        starts = [0] if samples.positions is None else np.flatnonzero(samples.positions[row, :length] == 0).tolist()
        total = torch.zeros(())
        for start, stop in pairwise([*starts, length]):
            self._place = (row, start)
            logits = self.model(
                input_ids=torch.tensor(samples.input_ids[None, row, start:stop]), use_cache=False
            ).logits
            targets = torch.tensor(samples.labels[row, start + 1 : stop])
            total = total + self._loss(logits[0, :-1], targets)
        return total

    def _balance(self, calls: list[Any]) -> Tensor:
        logits, _, chosen = (torch.cat(parts) for parts in zip(*calls, strict=True))
        experts, k = logits.shape[-1], chosen.shape[-1]
        if k < experts:
            top = logits.detach().topk(k + 1).values
            self.router_is_tied |= bool((top[:, -2] - top[:, -1]).min() < _ROUTER_TIE * logits.abs().max())
        shares = torch.bincount(chosen.flatten(), minlength=experts) / len(logits)
        return experts * (shares * logits.softmax(dim=-1).mean(dim=0)).sum()

    @torch.no_grad()
    def _fill(self, loaded: set[str]) -> None:
        """Give values to all that `from_pretrained` has not `loaded`."""
        model, blueprint = self._config.model, self._blueprint
        is_ours_to_read = model.path and model.pretrained and not loaded
        pretrained = PretrainedWeights(model.path, blueprint) if model.path and is_ours_to_read else None
        tensors = self.model.state_dict()
        for name, shape in blueprint.shapes.items():
            if pretrained and name in pretrained:
                pretrained.read_into(name, Box.whole(shape), tensors[name])
            elif plain_name(name) not in loaded:
                tensors[name].copy_(blueprint.initial_values(name, Box.whole(shape)))


def norm_of(tensors: dict[str, Tensor]) -> float:
    return sum(tensor.double().square().sum().item() for tensor in tensors.values()) ** 0.5
