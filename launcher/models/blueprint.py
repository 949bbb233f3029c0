"""The unsplit model on the meta device, and all that can be known of it without weights."""

import re
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from launcher.compat.transformers import set_experts_implementation
from launcher.config import tasks
from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError
from launcher.models.adapter_names import plain_name
from launcher.models.analysis.attention_kinds import AttentionKind, plain_attention
from launcher.models.analysis.behaviour import Behaviour, fixed_rope_length
from launcher.models.analysis.conclusion import conclude
from launcher.models.analysis.draws import Draws, find_draws
from launcher.models.analysis.expert_cuts import EXPERT_ALIGNMENT
from launcher.models.analysis.parts import Parts, find_parts, last_stack
from launcher.models.analysis.router_bias import find_router_bias
from launcher.models.analysis.split_check import SplitCheck
from launcher.models.analysis.splits import Splits
from launcher.models.analysis.stacks import find_indexers, without_effect
from launcher.models.analysis.together import RowProbe
from launcher.models.analysis.trace import Trace, is_experts, trace_model
from launcher.models.architecture import load_architecture, random_settings
from launcher.models.building import as_causal_lm, build_model, has_towers
from launcher.models.dense_experts import route_dense_experts
from launcher.models.initialisation import InitRecorder
from launcher.models.inputs import ModelInputs
from launcher.models.labels import find_labels
from launcher.models.lora import add_adapters, freeze, lora_targets, stacked_targets
from launcher.models.named_inputs import MADE_UP, PAIR_INPUT, NamedInputs
from launcher.models.patterns import PlanPatterns
from launcher.models.starting_adapter import StartingAdapter
from launcher.shards import Box
from launcher.shards.custody import Custody
from launcher.shards.model_plan import ModelPlan, parents

_NOT_LEFT_TO_RIGHT = "that is built for models that read a row of tokens from left to right, and this one does not"


class Blueprint:
    """Plugins go on to cut `model`; everything else here keeps describing the unsplit one."""

    def __init__(
        self,
        config: ModelConfig,
        seed: int = 0,
        made: Any = None,
        plan: ModelPlan | None = None,
        trains: bool = True,
        example: NamedInputs | None = None,
        find_custody: Callable[[nn.Module, dict[str, str]], dict[str, Custody]] | None = None,
    ) -> None:
        """`made` is a model that a script has made, in place of the config's. If `plan` fits, nothing is searched.

        `example` is the row to trace it on, if its task takes more than tokens. See `training.blueprints`.
        """
        self.config, self._seed = config, seed
        self.task = task = tasks.CUSTOM if config.input_shape else config.task or tasks.CAUSAL_LM
        scores = task == tasks.REWARD
        if config.input_shape and example is None:
            pair = {PAIR_INPUT: np.ones(config.input_shape, np.float32), "labels": np.zeros((), np.int64)}
            example = NamedInputs(MADE_UP, pair)
        self.hf_config = load_architecture(config) if made is None or config._target_ else made.config
        recorder = InitRecorder(seed)
        try:
            self.model = _build(config, self.hf_config, recorder, made)
            self.patterns = PlanPatterns(config.plan, self.model, self.hf_config.model_type)
            self.inputs = None if task in tasks.TEXT_ONLY else ModelInputs(self.model, task, example)
            """How rows become the model's arguments. None if they are tokens alone."""
            self.trace = self.trace_again()
        except RequestError:
            raise
        except Exception as error:
            raise RequestError(_does_not_run(config, self.hf_config.model_type, error, example)) from error
        self.custody = find_custody(self.model, self.patterns.styles) if find_custody else {}
        """The parameters that a plugin trains itself."""
        added = {name: values for one in self.custody.values() for name, values in one.buffers.items()}
        self.apart = {*self.custody, *added}
        """Those, and the buffers that the plugin keeps for them."""
        self.parts = find_parts(self.model, self.trace, self.patterns, task)
        sizes = [(name, *weight.shape) for name, weight in self.model.named_parameters()]
        sizes += [(name,) for name in sorted(self.apart)]
        self.fingerprint = self.trace.fingerprint(sizes)
        # The model's code may have changed while a job waited in the queue.
        if plan and plan.fingerprint != self.fingerprint:
            plan = None
        found = plan or Splits(self.model, self.parts, self.trace, self.patterns)
        table = self.model.get_submodule(self.parts.embedding or "")
        words, outputs = getattr(table, "num_embeddings", 2**62), self.trace.logits.shape[-1]
        if scores and (outputs != 1 or not self.parts.embedding):
            cause = (
                f"the model must embed tokens and give one score for each, and gives {list(self.trace.logits.shape)}"
            )
            raise RequestError(Problem("model.task", cause, "give it one label, or a last layer with one output"))
        self.vocab_size: int = min(words, outputs) if self.trace.reads_tokens and not scores else words
        self.labels = find_labels(self.model, config, self.inputs, self.trace.logits.shape)
        """What the labels mean, for a task whose rows are not read from left to right."""
        if self.inputs and self.trace.reads_tokens and self.tokens_in_trace != self.inputs.example.tokens:
            cause = (
                f"it gives logits for {self.tokens_in_trace} places, and a row has {self.inputs.example.tokens} tokens"
            )
            raise RequestError(Problem("model.path", cause, "name a model whose images have tokens in the row"))
        if self.inputs:
            self.inputs.words = getattr(table, "num_embeddings", None)
            self.inputs.classes = outputs if self.labels is None or self.labels.is_a_class else None

        self.classifier = self._find_classifier()
        """The parameters that turn a model's body into a classifier, by their names without adapters."""
        unreached = without_effect(self.model, self.trace, self.parts.idle) if self.inputs else []
        self.indexers = find_indexers(self.model, self.trace)
        """Modules that only choose, as the indexers of sparse attention do. They get no gradient, and so no decay."""
        self.starting_adapter = start = StartingAdapter(config.lora.path) if config.lora.path else None
        self.lora = start.settings(config.lora) if start else config.lora
        """The config's settings, with those that the starting adapter brings."""
        self.adapted = lora_targets(self.model, self.lora, self.parts, self.trace, start)
        """What has a LoRA adapter. The trace shows the model without."""
        if self.adapted:
            with recorder.recording():
                add_adapters(self.model, self.lora, self.adapted)
            for name, parameter in self.model.named_parameters():
                if plain_name(name) in self.classifier:  # It may be new, and is too small to gain from an adapter.
                    parameter.requires_grad_()
        if start:
            for name in start.trained(self.model):
                self.model.get_parameter(name).requires_grad = True
        # Text never reaches the other towers of a composite model, and weight decay would wear them away.
        self.idle = self.parts.idle if has_towers(self.hf_config) else ()
        if self.inputs and isinstance(self.model, PreTrainedModel):
            self.idle = tuple(unreached)
        if trains:
            freeze(self.model, config, self.idle, has_adapters=bool(self.lora.r))
        else:
            self.model.requires_grad_(False)

        tensors = self.model.state_dict(keep_vars=True) | added
        stored_as = {id(tensor): name for name, tensor in reversed(tensors.items())}
        self.aliases = {name: stored_as[id(t)] for name, t in tensors.items() if stored_as[id(t)] != name}
        """The name under which each tied tensor is stored."""
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if name not in self.aliases}
        """The shape of every saved tensor."""
        self.buffers = {name for name in self.shapes if not isinstance(tensors[name], nn.Parameter)}
        self.frozen = {name for name in self.shapes if not tensors[name].requires_grad} - self.buffers
        self.init_ops = {name: recorder.ops_of(tensors[name].detach()) for name in self.shapes}
        if start:
            start.fit(self.shapes, self.aliases, stacked_targets(self.adapted))
        if config.path and config.pretrained:
            self.conversions  # noqa: B018 (plugins will rename classes and take modules away)
        self.plan = conclude(self, found) if isinstance(found, Splits) else found
        self._faults: dict[tuple[str, int], str | None] = {}
        if task == tasks.IMAGE_TEXT and self.parts.layers:
            # Only the search for blocks looks into the tower. All else means the attention that reads the row's tokens.
            calls, in_text = self.trace.attention, set(self.parts.stacks[-1])
            self.trace.attention = {name: call for name, call in calls.items() if in_text.intersection(parents(name))}

    def trace_again(self) -> Trace:
        given = self.inputs.of(self.inputs.example) if self.inputs else None
        return trace_model(self.model, given, reads_tokens=self.task in tasks.NEXT_TOKEN)

    @property
    def text_parts(self) -> Parts:
        """The parts with only the last stack of layers: a decoder's, without its tower or its encoder."""
        return last_stack(self.parts, self.trace)

    @property
    def tokens_in_trace(self) -> int | None:
        """Those that the last layer was given. None where the rows are not as long as `data.seq_len` says."""
        if self.trace.reads_tokens:
            return self.trace.logits.shape[1]
        if self.inputs is None or self.task in (tasks.CUSTOM, tasks.IMAGE_CLASSIFICATION):
            return None
        example = self.inputs.example
        return len(example["labels"]) if self.task in tasks.ENCODER_DECODERS else example.tokens or None

    def _find_classifier(self) -> list[str]:
        if self.task == tasks.REWARD:
            modules = [self.parts.head]
        elif self.task in tasks.CLASSIFIERS and isinstance(self.model, PreTrainedModel):
            body = self.model.base_model_prefix
            modules = [name for name, _ in self.model.named_children() if name != body]
            modules.append(f"{body}.pooler")
        else:
            return []
        return [name for name, _ in self.model.named_parameters() if set(modules).intersection(parents(name))]

    @property
    def reads_images(self) -> bool:
        """Whether it is an image-text model with a tower that runs for some rows, and not for others."""
        return self.task == tasks.IMAGE_TEXT and self.inputs is not None and self.inputs.example.has_images

    @property
    def running_statistics(self) -> list[str]:
        """The saved buffers that a forward pass changes, such as a batch norm's."""
        return [name for name in self.trace.changed_buffers if name in self.buffers]

    @property
    def text_model(self) -> str:
        """The module that runs the layers which read the row's tokens, and no tower."""
        around = parents(self.parts.stacks[-1][0]) if self.task == tasks.IMAGE_TEXT else ()
        return next((name for name in around if name in self.trace.calls), "")

    @cached_property
    def needs_padding_mask(self) -> bool:
        """Whether a token of an image-text model may look to its right, where the padding is."""
        return not self.trace.attention or bool(self.trace.attention.keys() - self.plain_attention.keys())

    def initial_values(self, name: str, box: Box) -> Tensor:
        if self.starting_adapter and name in self.starting_adapter:
            return self.starting_adapter.values(name, box)
        return self.init_ops[name].make(box, self._seed, plain_name(name))

    def starts_from_adapter(self, name: str) -> bool:
        """Whether the tensor's `initial_values` go ahead of the pretrained weights."""
        return self.starting_adapter is not None and name in self.starting_adapter

    @cached_property
    def conversions(self) -> list[Any]:
        """How `from_pretrained` renames, joins and splits saved tensors for this model."""
        return get_model_conversion_mapping(self.model) if isinstance(self.model, PreTrainedModel) else []

    @cached_property
    def randomness(self) -> list[str]:
        """What makes the forward pass random: keys of the model's config, or else the names of its dropout modules."""
        keys = random_settings(self.hf_config, self.task)
        if self.config.lora.dropout:
            keys.append("model.lora.dropout")
        if keys or not (self.trace.is_random or (self.config._target_ and self.trace.draws_one_number)):
            return keys
        names = (name for name, module in self.model.named_modules() if getattr(module, "p", 0))
        return list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)) or ["its forward pass"]

    @cached_property
    def draws(self) -> Draws:
        """Where the forward pass draws its random numbers. Read it before the model is cut."""
        return find_draws(self)

    @cached_property
    def router_biases(self) -> dict[str, str]:
        """For each router that has one, the buffer that shifts its choice of experts."""
        found = {router: find_router_bias(self.model, self.trace, router) for router in self.parts.routers}
        return {router: bias for router, bias in found.items() if bias}

    @cached_property
    def behaviour(self) -> Behaviour:
        return Behaviour(self.model, self.trace, self.text_parts, self.vocab_size)

    @cached_property
    def looks_ahead(self) -> str | None:
        return _tried(self.behaviour.looks_ahead) if self.task in tasks.TEXT_ONLY else None

    @cached_property
    def mixes_tokens_itself(self) -> str | None:
        """Why a token's output may depend on more than its position and what attention and mixers show it."""
        if not self.trace.reads_tokens:
            return _NOT_LEFT_TO_RIGHT
        reason = _tried(lambda: self.behaviour.mixes_tokens_itself(self.plain_attention, self.plan.mixers))
        return reason or (_tried(self._mixes_images) if self.inputs else None)

    def _mixes_images(self) -> str | None:
        assert self.inputs is not None
        if not self.text_model:
            return "its text model is no module of its own, at which to cut the rows once the images are in"
        with self.behaviour.without_masks(self.plan.mixers):
            return RowProbe(self.model, self.trace, self.parts, self.inputs).differs_when_cut(self.text_model)

    @cached_property
    def plain_attention(self) -> dict[str, AttentionKind]:
        """The attention modules that our own kernels can compute."""
        return plain_attention(self.model, self.trace)

    @cached_property
    def needs_whole_sequences(self) -> str | None:
        """Why the ranks of a split block cannot each keep some of the tokens between blocks."""
        if self.plan.region is None:
            if not self.trace.reads_tokens:
                return _NOT_LEFT_TO_RIGHT
            return self.text_parts.not_a_chain or f"{self.parts.uneven_experts[0]} gets other tokens than the layers"
        return self.behaviour.mixes_tokens_between(self.plan.blocks, self.plan.region)

    @cached_property
    def fixed_rope_length(self) -> float:
        return fixed_rope_length(self.model)

    def unsplittable_by(self, ranks: int, among: Container[str] | None = None) -> str | None:
        """A block that computes something else on this many ranks. Blocks were chosen by how they do on two."""
        for block in self.plan.blocks if ranks > 2 else ():
            if block.is_probed and (among is None or block.home in among):
                if (key := (block.home, ranks)) not in self._faults:
                    self._faults[key] = SplitCheck(self.model, self.trace, block).fault(block, ranks)
                if self._faults[key]:
                    return block.home
        return None


def _tried(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:
        return f"on a short batch it raises {type(error).__name__}: {error}"


def _build(config: ModelConfig, hf_config: Any, recorder: InitRecorder, made: Any) -> Any:
    with recorder.recording():
        model = build_model(config, hf_config) if made is None else as_causal_lm(made, config)
        recorder.adopt_copies(model)
    loads = made is None and config.path and config.pretrained and not config._target_
    if loads and config.task not in tasks.TEXT_ONLY:
        # As `from_pretrained` leaves it, whatever its class froze when it was built, such as Whisper's positions.
        model.requires_grad_()
    route_dense_experts(model)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, recorder.real(buffer))
        if is_experts(module) and any(n % EXPERT_ALIGNMENT for weight in module.parameters() for n in weight.shape[1:]):
            set_experts_implementation(module, "eager")
    return model


def _does_not_run(config: ModelConfig, model_type: str, error: Exception, example: NamedInputs | None) -> Problem:
    what = f"{type(error).__name__}: {error}"
    if "more than 1 value per channel" in what:
        cause = "it has a batch norm that needs several samples, whose result would depend on the layout"
        return Problem("model", cause, "use a group or layer norm in its place")
    if example is not None and not config.input_shape and not isinstance(error, ImportError):
        given = ", ".join(f"{name} {list(np.shape(value))}" for name, value in example.items())
        cause = f"{config._target_ or f'this {model_type} model'} does not run on it, with {given}: {what}"
        fix = "give its keyword arguments for one sample with no batch dim"
        if config.task == tasks.IMAGE_TEXT:
            fix += ", but the images as its processor returns them"
        return Problem(example.where, cause, fix)
    if re.search("pixel_values|required positional argument|required as a model input", what) and not config._target_:
        cause = f"this {model_type} model does not run on text alone: {what}"
        return Problem("model.path", cause, "name a model that predicts text from the text before it")
    if isinstance(error, ImportError) and not config._target_:
        return Problem("model.path", f"it needs a library: {' '.join(str(error).split())}", "install it")
    if not config._target_:
        return Problem(
            "model.config", f"this {model_type} model does not run: {what}", "check that its sizes fit each other"
        )
    given = f"floats of shape {[1, *config.input_shape]}" if config.input_shape else "token ids of shape [1, tokens]"
    fix = "give it a forward(inputs) that returns a tensor, and set model.input_shape unless it reads tokens"
    return Problem("model._target_", f"{config._target_} does not run on {given}: {what}", fix)
