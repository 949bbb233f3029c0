"""What training assumes of a language model, tried with the low-rank probe. Each function says what fails, or None."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from launcher.compat.patching import patched
from launcher.compat.transformers import set_attention_implementation
from launcher.models.analysis.low_rank_probe import agree, made_up_weights, probe_model
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import Trace
from launcher.models.arguments import by_key, value_at
from launcher.models.attention import attending_with
from launcher.models.hooks import map_input, map_output
from launcher.models.mixing import Prelude, run_by_document
from launcher.models.stand_ins import SkippedLayer
from launcher.shards.model_plan import Mixer, ParallelBlock, Region, is_inside

_TOKENS = 8
_ALONE = "launcher_alone"


class Behaviour:
    def __init__(self, model: Any, trace: Trace, parts: Parts, vocab_size: int) -> None:
        self._model, self._trace, self._parts = model, trace, parts
        self._weights = made_up_weights(model)
        self._ids = (3 + 5 * torch.arange(2 * _TOKENS).view(2, _TOKENS)) % vocab_size
        self._positions = torch.arange(_TOKENS)[None]
        self.skipped: Mapping[str, nn.Module] = {}
        """Stand-ins for layers that need not be tried, since each takes as long as a whole small model."""

    def looks_ahead(self) -> str | None:
        """Rows are padded on the right and get no mask, so a token must see neither later ones nor other rows."""
        if not agree(self._logits(self._ids[1:, :5]), self._logits(self._ids)[1:, :5]):
            return "its logits depend on later tokens, or on the other rows of the batch"
        return None

    def mixes_tokens_itself(self, plain: Collection[str], mixers: Sequence[Mixer]) -> str | None:
        """How tokens may meet other than in the `plain` attention modules and in the mixers."""
        trace, model = self._trace, self._model
        for name, module in model.named_modules():
            if name not in trace.calls or any(is_inside(name, mixer.name) for mixer in mixers):
                continue
            if isinstance(module, nn.Conv1d | nn.RNNBase):
                return f"{name} is a recurrent or convolutional layer that cannot run on each document alone"
            if name in trace.attention and (name not in plain or name in trace.counting):
                return f"{name} attends in a way of its own, and cannot run on each document alone"
            if name in trace.reading_masks and any(is_inside(name, layer) for layer in self._parts.layers):
                return f"{name} reads the attention mask, and cannot run on each document alone"
        some = torch.tensor([1, 2, 6, 7])
        with self.without_masks(mixers):
            whole, part = self._logits(self._ids[:1]), self._logits(self._ids[:1, some], some[None])
        if not agree(part, whole[:, some]):
            return "it numbers its positions in its own way, or mixes tokens outside its attention"
        return self._joins_documents(plain, mixers) if mixers else None

    @contextmanager
    def without_masks(self, mixers: Sequence[Mixer]) -> Iterator[None]:
        """Inside, no token sees another in attention or in a mixer."""
        with attending_with(self._model, _ALONE), ExitStack() as stack:
            for mixer in mixers:
                module = self._model.get_submodule(mixer.name)
                stand_in = SkippedLayer(module, self._trace.calls[mixer.name][0].result)
                stack.enter_context(patched(module, "forward", partial(_without_mixing, mixer, stand_in)))
            yield

    def _joins_documents(self, plain: Collection[str], mixers: Sequence[Mixer]) -> str | None:
        """Two documents in a row, with the mixers run on each, must give what each gives alone."""
        model, lengths = self._model, [3, _TOKENS - 3]
        documents = self._ids[:1].split(lengths, dim=1)
        prelude = Prelude(model, self._parts, self._trace, mixers, torch.empty(0))
        alone = [prelude(ids) if any(mixer.remade for mixer in mixers) else None for ids in documents]
        with ExitStack() as stack:
            for module in map(model.get_submodule, plain):
                stack.enter_context(patched(module, "config", copy.copy(module.config)))
                set_attention_implementation(module.config, _ALONE)
            expected = torch.cat([self._logits(ids) for ids in documents], dim=1)
            for mixer in mixers:
                module = model.get_submodule(mixer.name)
                by_document = partial(_by_document, mixer, module.forward, lengths, alone)
                stack.enter_context(patched(module, "forward", by_document))
            packed = self._logits(self._ids[:1], torch.cat([self._positions[:, :count] for count in lengths], dim=1))
        return None if agree(packed, expected) else "its layers keep something from one document to the next"

    def mixes_tokens_between(self, blocks: list[ParallelBlock], region: Region) -> str | None:
        """Sequence parallelism gives all tokens to blocks and to attention, and only some to the rest of a layer."""
        model = self._model
        ends = {name: name for name in self._trace.attention.keys() - {block.attention for block in blocks}}
        ends |= {block.name: block.end for block in blocks}
        ends = {name: end for name, end in ends.items() if region.in_its_layers(name)}
        whole: dict[str, Tensor] = {}
        agreed: list[bool] = []

        def keep(name: str, hidden: Tensor) -> Tensor:
            return whole.setdefault(name, hidden.clone()).clone()

        def gather(name: str, hidden: Tensor) -> Tensor:
            agreed.append(agree(hidden, _later_half(whole[name])))
            return whole[name].clone()

        def run(enter: Any, positions: Tensor | None) -> Tensor:
            with ExitStack() as hooks:
                for name, end in ends.items():
                    hooks.enter_context(map_input(model.get_submodule(name), partial(enter, name)))
                    if enter is gather:
                        hooks.enter_context(map_output(model.get_submodule(end), _later_half))
                if enter is gather:
                    hooks.enter_context(map_input(model.get_submodule(region.begin), _later_half))
                hooks.enter_context(map_output(model.get_submodule(region.end), partial(enter, "")))
                return self._logits(self._ids[:1], positions)

        try:
            agreed.append(agree(run(keep, None), run(gather, self._positions)))
        except Exception:  # Most code that cannot work on some of the tokens fails on their shape.
            agreed.append(False)
        return (
            None if all(agreed) else "its layers need all tokens also outside attention, or number them their own way"
        )

    def _logits(self, input_ids: Tensor, positions: Tensor | None = None) -> Tensor:
        inputs = {"input_ids": input_ids, "use_cache": False}
        if positions is not None:
            inputs["position_ids"] = positions
        return probe_model(self._model, self._weights, self.skipped, inputs).logits


def fixed_rope_length(model: nn.Module) -> float:
    """The length past which rotary frequencies depend on the largest position that the model is given."""
    lengths = [float("inf")]
    for module in model.modules():
        kinds, usual = str(getattr(module, "rope_type", "")), getattr(module, "original_max_seq_len", 0)
        if "longrope" in kinds:
            lengths.append(module.config.rope_parameters.get("original_max_position_embeddings", usual))  # type: ignore[union-attr, operator]
        elif "dynamic" in kinds:
            lengths.append(usual)
    return min(lengths)


def _without_mixing(mixer: Mixer, stand_in: SkippedLayer, *args: Any, **kwargs: Any) -> Any:
    """In place of a mixer: each token's result shows all that the mixer was given for that token."""
    hidden, *others = ((value_at(by_key(args, kwargs), path), dim) for path, dim in mixer.by_token)
    result = hidden[0].roll(1, -1)
    for tensor, dim in others:
        if tensor is not None:
            by_token = tensor.movedim(dim, 1)[..., None].flatten(2).float().mean(dim=2)
            result = result + by_token.view(*by_token.shape, *[1] * (result.ndim - 2))
    return stand_in.like_original(result)


def _by_document(
    mixer: Mixer, forward: Callable[..., Any], lengths: list[int], alone: Any, *args: Any, **kwargs: Any
) -> Any:
    return run_by_document(mixer, forward, by_key(args, kwargs), lengths, alone)


def _later_half(hidden: Tensor) -> Tensor:
    return hidden.chunk(2, dim=-2)[1].contiguous()


def _attend_alone(module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
    """Each token sees only itself, in a way that shows how its query and key were turned by its position."""
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], dim=1) for one in (key, value))
    gate = (query.sum(dim=-1, keepdim=True) + key.sum(dim=-1, keepdim=True)) / query.shape[-1] ** 0.5
    return (value * gate.sigmoid()).transpose(1, 2).contiguous(), None


AttentionInterface.register(_ALONE, _attend_alone)
