"""The model with its objective: the module that engines wrap and run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from launcher.compat.torch import is_hooked
from launcher.models.blueprint import Blueprint
from launcher.models.hooks import map_input
from launcher.models.stand_ins import Reached, StandIn, replacing
from launcher.objectives.base import Objective
from launcher.objectives.lm import LanguageModelling
from launcher.objectives.outputs import Vocabulary
from launcher.randomness.keys import BatchKeys
from launcher.training.batch import Batch
from launcher.training.loss import Loss
from launcher.training.outputs import HeadInput, RankOutputs

# Logits that exist at once. A GPU needs larger matmuls to be busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}


class Task(nn.Module):
    """Calling it gives a number whose gradient is that of `batch`'s part of the step's loss."""

    batch: Batch
    """The microbatch that is running, also while a layer is recomputed."""
    token_weight: Tensor
    """The loss scale over the objective's weight of the global batch."""
    loss_scale: Tensor

    def __init__(self, blueprint: Blueprint, device: torch.device, loss: Loss, leaves_forward_early: bool) -> None:
        super().__init__()
        parts, trace = blueprint.parts, blueprint.trace
        self.model, self.device = blueprint.model, device
        calls = trace.calls.get(parts.head, []) if parts.head else []
        # A hook of the user's may mix tokens, and must then see them all.
        plain_head = not calls or not is_hooked(self.model.get_submodule(parts.head))
        self.body = parts.body if plain_head and leaves_forward_early else None
        """The module from whose output the head is run in chunks; None to run it whole."""
        self.ends_with_head = not parts.body and len(calls) == 1 and calls[0].handed_on(trace.logits)
        """Whether the head's result is the logits. The model's forward pass is then left there."""
        picks_tokens = parts.body or (self.ends_with_head and leaves_forward_early)
        self.head = parts.head if plain_head and picks_tokens else None
        """Without a `body`: the module that is given only the tokens that are asked for; None to run it on all."""
        self.local_vocab: int = trace.logits.shape[-1]
        """The most logits of a token that any rank makes."""
        self.vocabulary = Vocabulary()
        self.cross_entropy = loss
        self.objective: Objective = LanguageModelling()
        self.teacher_logits: Callable[[Batch, slice], Tensor] | None = None
        """Those of a run of the microbatch's labelled tokens, for this rank's words."""
        self.sequence_groups: list[ProcessGroup] = []
        """Their ranks each run a part of a row."""
        self.compute: Callable[..., Tensor] = self.loss
        """What a call runs. A pipeline puts one of its stages here."""
        self.stage = 0
        """Which of this rank's stages that is."""
        self.reports_loss = True
        """False where another rank has the same tokens."""
        self.sums: dict[str, Tensor] = {}
        """This rank's terms of the step's `loss` and of the objective's metrics."""
        self.loss_scale, self.token_weight = torch.ones((), device=device), torch.ones((), device=device)
        self.chunk_logits = CHUNK_LOGITS[device.type]
        self._keys_of_part: BatchKeys | None = None

    def forward(self, *activations: Tensor) -> Tensor:
        return self.compute(*activations)

    def loss(self) -> Tensor:
        outputs = RankOutputs(self)
        loss = outputs.weighted_loss()
        if self.reports_loss:
            for name, value in outputs.logged.items():
                self.sums[name] = self.sums[name] + value if name in self.sums else value
        return loss

    def random_keys(self) -> BatchKeys | None:
        """None also while a probe runs the model, ahead of the first microbatch."""
        if self._keys_of_part is not None:
            return self._keys_of_part
        return self.batch.keys if hasattr(self, "batch") else None

    @contextmanager
    def drawing_with(self, keys: BatchKeys | None) -> Iterator[None]:
        """For a module that is given only a part of the microbatch."""
        outer, self._keys_of_part = self._keys_of_part, keys
        try:
            yield
        finally:
            self._keys_of_part = outer

    def take_sums(self) -> dict[str, Tensor | float]:
        """The same names on every rank."""
        sums, self.sums = self.sums, {}
        return {name: sums.get(name, 0.0) for name in ("loss", *self.objective.metrics)}

    def run_model(self, tokens: Tensor | None) -> HeadInput:
        """As far as the head if it can, for the tokens with these flat indices; with None, for all samples."""
        inputs = self.batch.model_inputs()
        if tokens is None:
            # With no row to count, one still runs on, since other ranks wait in the backward pass.
            return HeadInput(self.model(**inputs).logits[: max(1, len(self.batch.targets))])
        if self.body is not None:
            return self._run_body(self.body, inputs, tokens)
        if self.head is None:
            return HeadInput(_select(tokens, self.model(**inputs).logits))
        head = self.model.get_submodule(self.head)
        with map_input(head, lambda hidden: _select(tokens, hidden)[None], first=True):
            if not self.ends_with_head:
                return HeadInput(self.model(**inputs).logits.squeeze(0))
            # The model may go on to a loss of its own, for which it would expect all tokens.
            with head.register_forward_hook(_leave_with_output):
                return HeadInput(run_until_reached(self.model, inputs).squeeze(0))

    def _run_body(self, name: str, inputs: dict[str, Any], tokens: Tensor) -> HeadInput:
        body = self.model.get_submodule(name)
        with body.register_forward_hook(_leave_with_output):
            output = run_until_reached(self.model, inputs)
        kind, ids = type(output), _select(tokens, self.batch.input_ids)

        def head(hidden: Tensor, span: slice) -> Tensor:
            # The causal LM's own code turns hidden states into logits, with its scaling and its softcap.
            with replacing(self.model, {name: StandIn(body, kind(last_hidden_state=hidden[None]))}):
                return self.model(input_ids=ids[None, span], use_cache=False).logits.squeeze(0)

        return HeadInput(_select(tokens, output.last_hidden_state), head)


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
