"""The model with its loss: the module that engines wrap and run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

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
    loss_scale: float
    totals: dict[str, Tensor]
    """This rank's terms of the step's metrics, which are summed over all ranks."""

    def __init__(self, model: Any, body: str | None, vocab_size: int, device: torch.device, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self.body = body
        """The module whose output the loss is taken from in chunks; None to take it whole."""
        self.local_vocab = vocab_size
        """The most logits of a token that any rank makes."""
        self.cross_entropy = loss
        self.compute: Callable[..., Tensor] = self.loss
        """What a call runs. A pipeline puts one of its stages here."""
        self.reports_loss = True
        """False where another rank computes the same loss."""
        self.totals = {"loss": torch.zeros((), dtype=torch.float64, device=device)}
        self.chunk_logits = CHUNK_LOGITS[device.type]
        self.after_chunk: Callable[[], None] = lambda: None
        """Called when a chunk has added to the head's gradient."""

    def __call__(self, *activations: Tensor) -> Tensor:
        # On a GPU, the FSDP of torch 2.11 and 2.12 fails on a call with no arguments.
        return super().__call__(*activations, unused=None)

    def forward(self, *activations: Tensor, unused: None) -> Tensor:
        return self.compute(*activations)

    def loss(self) -> Tensor:
        inputs, targets = self.batch.model_inputs(), self.batch.targets.flatten()
        if self.batch.input_ids.is_floating_point():
            return self._weighted(self.model(**inputs).logits, self.batch.targets)
        chunks = -(-len(targets) * self.local_vocab // self.chunk_logits)
        if chunks == 1 or self.body is None:
            return self._weighted(self.model(**inputs).logits.flatten(0, 1), targets)
        return self._loss_in_chunks(self.model.get_submodule(self.body), inputs, targets, chunks)

    def _loss_in_chunks(self, body: nn.Module, inputs: dict[str, Any], targets: Tensor, chunks: int) -> Tensor:
        """Runs the head's backward pass at once for each chunk, so that full logits never exist."""
        with body.register_forward_hook(_leave_with_output):
            output = run_until_reached(self.model, inputs)
        hidden = output.last_hidden_state.flatten(0, 1)
        grads = []
        for part, ids, part_targets in zip(
            *(tensor.chunk(chunks) for tensor in (hidden.detach(), inputs["input_ids"].flatten(), targets)), strict=True
        ):
            part = part.requires_grad_()
            # The causal LM's own code turns hidden states into logits, with its scaling and its softcap.
            with _returning(body, type(output)(last_hidden_state=part[None])):
                loss = self._weighted(self.model(input_ids=ids[None], use_cache=False).logits[0], part_targets)
            if loss.requires_grad:
                loss.backward()
                self.after_chunk()
                grads.append(part.grad)
        return _WithGradient.apply(hidden, torch.cat(grads)) if grads else hidden.new_zeros((), dtype=torch.float32)

    def _weighted(self, logits: Tensor, targets: Tensor) -> Tensor:
        total = self.cross_entropy(logits, targets)
        if self.reports_loss:
            self.totals["loss"] += total.detach()
        return total * self.token_weight


def run_until_reached(model: nn.Module, inputs: dict[str, Any]) -> Any:
    try:
        model(**inputs)
    except Reached as reached:
        return reached.value
    raise RuntimeError("the model's forward pass skipped a module that its trace ran")


def _leave_with_output(module: nn.Module, args: Any, output: Any) -> None:
    raise Reached(output)


@contextmanager
def _returning(module: nn.Module, output: Any) -> Iterator[None]:
    module.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del module.forward


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> Any:
        return ctx.saved_tensors[0], None
