"""The model with its loss: the module that engines wrap and run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import is_hooked
from launcher.models.blueprint import Blueprint
from launcher.models.hooks import map_input
from launcher.models.stand_ins import StandIn, replacing
from launcher.training.batch import Batch
from launcher.training.loss import Loss

# Logits that exist at once. A GPU needs larger matmuls to be busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}


class Reached(Exception):
    """Leaves the model's forward pass early, with a value from inside it."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Task(nn.Module):
    """Calling it gives a number whose gradient is that of `batch`'s part of the step's loss."""

    batch: Batch
    """The microbatch that is running, also while a layer is recomputed."""
    token_weight: Tensor
    """The loss scale over the predicted tokens of the global batch."""
    loss_scale: Tensor
    loss_sum: Tensor
    """This rank's term of the step's summed loss."""

    def __init__(self, blueprint: Blueprint, device: torch.device, loss: Loss, leaves_forward_early: bool) -> None:
        super().__init__()
        parts, trace = blueprint.parts, blueprint.trace
        self.model = blueprint.model
        calls = trace.calls.get(parts.head, []) if parts.head else []
        # A hook of the user's may mix tokens, and must then see them all.
        plain_head = not calls or not is_hooked(self.model.get_submodule(parts.head))
        self.body = parts.body if plain_head and leaves_forward_early else None
        """The module whose output the loss is taken from in chunks; None to take it whole."""
        self.ends_with_head = not parts.body and len(calls) == 1 and calls[0].handed_on(trace.logits)
        """Whether the head's result is the logits. The model's forward pass is then left there."""
        self.head = (
            parts.head if plain_head and (parts.body or (self.ends_with_head and leaves_forward_early)) else None
        )
        """Without a `body`: the module that is given only the labelled tokens; None to run it on all."""
        self.local_vocab = blueprint.vocab_size
        """The most logits of a token that any rank makes."""
        self.cross_entropy = loss
        self.compute: Callable[..., Tensor] = self.loss
        """What a call runs. A pipeline puts one of its stages here."""
        self.reports_loss = True
        """False where another rank computes the same loss."""
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self.loss_scale, self.token_weight = torch.ones((), device=device), torch.ones((), device=device)
        self.chunk_logits = CHUNK_LOGITS[device.type]

    def forward(self, *activations: Tensor) -> Tensor:
        return self.compute(*activations)

    def loss(self) -> Tensor:
        """The head runs only on the tokens that have a label."""
        inputs, labelled, targets = self.batch.model_inputs(), self.batch.labelled, self.batch.targets
        if labelled is None:
            return self._weighted(self.model(**inputs).logits, targets)
        if self.body is not None:
            return self._loss_in_chunks(self.body, inputs, labelled, targets)
        if self.head is None:
            return self._weighted(_select(labelled, self.model(**inputs).logits), targets)
        head = self.model.get_submodule(self.head)
        with map_input(head, lambda hidden: _select(labelled, hidden)[None], first=True):
            if not self.ends_with_head:
                return self._weighted(self.model(**inputs).logits.squeeze(0), targets)
            # The model may go on to a loss of its own, for which it would expect all tokens.
            with head.register_forward_hook(_leave_with_output):
                return self._weighted(run_until_reached(self.model, inputs).squeeze(0), targets)

    def _loss_in_chunks(self, name: str, inputs: dict[str, Any], labelled: Tensor, targets: Tensor) -> Tensor:
        """Runs the head's backward pass at once for each chunk, so that full logits never exist."""
        body = self.model.get_submodule(name)
        with body.register_forward_hook(_leave_with_output):
            output = run_until_reached(self.model, inputs)
        kind, hidden = type(output), _select(labelled, output.last_hidden_state)
        ids = _select(labelled, inputs["input_ids"])
        del output

        def chunk_loss(part: Tensor, part_ids: Tensor, part_targets: Tensor) -> Tensor:
            # The causal LM's own code turns hidden states into logits, with its scaling and its softcap.
            with replacing(self.model, {name: StandIn(body, kind(last_hidden_state=part[None]))}):
                logits = self.model(input_ids=part_ids[None], use_cache=False).logits
            return self._weighted(logits.squeeze(0), part_targets)

        chunks = -(-len(targets) * self.local_vocab // self.chunk_logits)
        if chunks <= 1:
            return chunk_loss(hidden, ids, targets)
        grads = []
        for part, *rest in zip(*(tensor.chunk(chunks) for tensor in (hidden.detach(), ids, targets)), strict=True):
            loss = chunk_loss(part.requires_grad_(), *rest)
            if loss.requires_grad:
                loss.backward()
                grads.append(part.grad)
        return _WithGradient.apply(hidden, torch.cat(grads)) if grads else hidden.new_zeros((), dtype=torch.float32)

    def _weighted(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not len(targets):
            # With nothing to predict, the backward pass must still run: other ranks wait in it.
            return logits.float().sum() * 0
        total = self.cross_entropy(logits, targets)
        if self.reports_loss:
            self.loss_sum += total.detach()
        return total * self.token_weight


def _select(indices: Tensor, tensor: Tensor) -> Tensor:
    """[rows, tokens, ...] -> [indices, ...]"""
    return tensor.flatten(0, 1).index_select(0, indices)


def run_until_reached(model: nn.Module, inputs: dict[str, Any]) -> Any:
    try:
        model(**inputs)
    except Reached as reached:
        return reached.value
    raise RuntimeError("the model's forward pass skipped a module that its trace ran")


def _leave_with_output(module: nn.Module, args: Any, output: Any) -> None:
    raise Reached(output)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> Any:
        return ctx.saved_tensors[0], None
