"""The unsplit model on the meta device, and all that can be known of it without weights."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError, refuse
from launcher.models.architecture import load_architecture
from launcher.models.blocks import EXPERT_ALIGNMENT, find_splits
from launcher.models.layout import FIRST, LAST, Cut, Cuts
from launcher.models.made import adopt
from launcher.models.parts import find_parts, is_inside
from launcher.models.recipes import Recorder
from launcher.models.trace import Trace, is_experts, trace_model

_RANDOM_KEY = re.compile(r"^(?!summary_|classifier_).*(dropout|pdrop|layerdrop|drop_path|jitter)")
# A cost is the multiplications that a token takes. An embedding has none, but a dense gradient and an update.
_EMBEDDING_DISCOUNT = 8


class Blueprint:
    """Plugins go on to cut `model`; everything else here keeps describing the unsplit one."""

    def __init__(self, config: ModelConfig, seed: int = 0, made: Any = None) -> None:
        """`made` is a model that a script has made, in place of the config's."""
        self.hf_config = load_architecture(config) if made is None else made.config
        recorder = Recorder(seed)
        try:
            self.model = _build(self.hf_config, recorder, made)
            self.trace = trace_model(self.model)
        except Exception as error:
            cause = f"this {self.hf_config.model_type} model does not run: {type(error).__name__}: {error}"
            raise RequestError(Problem("model.config", cause, "check that its sizes fit each other")) from error
        refuse(_head_problems(self.trace))
        self.parts = find_parts(self.model, self.trace)
        self.splits = find_splits(self.model, self.parts, self.trace)

        tensors = self.model.state_dict(keep_vars=True)
        stored_as = {id(tensor): name for name, tensor in reversed(tensors.items())}
        self.aliases = {name: stored_as[id(t)] for name, t in tensors.items() if stored_as[id(t)] != name}
        """The name under which each tied tensor is stored."""
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if name not in self.aliases}
        """The shape of every saved tensor."""
        self.buffers = {name for name in self.shapes if not isinstance(tensors[name], nn.Parameter)}
        self.recipes = {name: recorder.recipe(tensors[name].detach()) for name in self.shapes}
        self.vocab_size: int = min(self.model.get_input_embeddings().weight.shape[0], self.trace.logits.shape[-1])

    @cached_property
    def randomness(self) -> list[str]:
        """The keys of the model's config that make its forward pass random."""
        values = self.hf_config.to_dict().items()
        return [key for key, value in values if _RANDOM_KEY.search(key) and isinstance(value, float) and value > 0]

    @cached_property
    def mixes_tokens_itself(self) -> str | None:
        """How tokens may meet other than in transformers' attention interface under a mask of transformers' making."""
        for name, module in self.model.named_modules():
            if name in self.trace.calls and isinstance(module, nn.Conv1d | nn.RNNBase):
                return f"{name} is a recurrent or convolutional layer"
        for layer in self.parts.layers or ("the model",):
            calls = [call for name, call in self.trace.attention.items() if is_inside(name, layer)]
            if not calls:
                return f"{layer} is recurrent, or has its own attention code (as models with ALiBi do)"
            if any(call.mask is None for call in calls):
                return f"{layer} makes its own attention mask"
        if "position_ids" not in inspect.signature(self.model.forward).parameters:
            return "the model takes no position_ids"
        return None

    def cuts(self) -> Cuts:
        """How each tensor is cut, as plain JSON."""
        return self._cuts

    @cached_property
    def _cuts(self) -> Cuts:
        parts = self.parts
        place_of: dict[str, int | str] = {name: index for index, name in enumerate(parts.layers)}
        place_of |= dict.fromkeys(parts.before, FIRST) | dict.fromkeys(parts.after, LAST)
        tensors = {name: self.splits.cuts.get(name, Cut()).copy() for name in self.shapes}
        costs: dict[int | str, int] = defaultdict(int)
        for name in (*self.shapes, *self.aliases):
            stored = self.aliases.get(name, name)
            cut, shape = tensors[stored], self.shapes[stored]
            modules = [name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)]
            cost = prod(shape)
            if stored in self.buffers:
                cut["buffer"], cost = True, 0
            elif modules and modules[0] in parts.experts:
                cut["expert"] = True
                cost = cost * self.trace.calls[modules[0]][0].args[1].shape[-1] // shape[0]
            elif parts.embedding and is_inside(name, parts.embedding):
                cost //= _EMBEDDING_DISCOUNT
            for place in (place_of[module] for module in modules if module in place_of):
                cut["place"] = [*cut.get("place", ()), place]
                costs[place] += cost
        layer_costs = [costs[index] for index in range(len(parts.layers))]
        return Cuts(tensors=tensors, layer_costs=layer_costs, first_cost=costs[FIRST], last_cost=costs[LAST])


def _head_problems(trace: Trace) -> Iterator[Problem]:
    for call in trace.attention.values():
        if (queries := call.query.shape[1]) % (keys := call.key.shape[1]):
            cause = f"{queries} query heads cannot share {keys} key/value heads equally"
            yield Problem("model.config", cause, "use a number of key/value heads that divides the query heads")


def _build(hf_config: Any, recorder: Recorder, made: Any) -> Any:
    if made is not None:
        model = adopt(made, recorder)
    else:
        with recorder.recording():
            model = AutoModelForCausalLM.from_config(hf_config, dtype=torch.float32)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, recorder.real(buffer))
        if is_experts(module) and any(n % EXPERT_ALIGNMENT for weight in module.parameters() for n in weight.shape[1:]):
            module.config._experts_implementation = "eager"
    return model.train()
