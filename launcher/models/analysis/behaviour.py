"""What training assumes of a language model, tried with the low-rank probe. Each function says what fails, or None."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from launcher.compat.patching import patched
from launcher.models.analysis.low_rank_probe import agree, made_up_weights, probing
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import AttentionCall, Trace
from launcher.models.attention import attending_with
from launcher.models.building import takes_positions
from launcher.models.hooks import map_input, map_output
from launcher.shards.model_plan import ParallelBlock, Region, is_inside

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

    def mixes_tokens_itself(self) -> str | None:
        """How tokens may meet other than in transformers' attention interface under a mask of transformers' making."""
        trace = self._trace
        for name, module in self._model.named_modules():
            if name in trace.calls and isinstance(module, nn.Conv1d | nn.RNNBase):
                return f"{name} is a recurrent or convolutional layer"
        for layer in self._parts.layers or ("the model",):
            calls = [call for name, call in trace.attention.items() if is_inside(name, layer)]
            if not calls:
                return f"{layer} is recurrent, or has its own attention code (as models with ALiBi do)"
            if any(call.mask is None for call in calls):
                return f"{layer} makes its own attention mask"
        if not takes_positions(self._model):
            return "the model takes no position_ids"
        some = torch.tensor([1, 2, 6, 7])
        with attending_with(self._model, _ALONE):
            whole, part = self._logits(self._ids[:1]), self._logits(self._ids[:1, some], some[None])
        if not agree(part, whole[:, some]):
            return "it numbers its positions in its own way, or mixes tokens outside its attention"
        return None

    def counts_positions_itself(self) -> str | None:
        """Such a count may have no effect until far into a sequence, where no probe would see it."""
        counting = self._trace.counting & self._trace.attention.keys()
        return f"{min(counting)} counts positions itself" if counting else None

    def joins_documents(self) -> str | None:
        packed = self._logits(self._ids[:1], torch.cat([self._positions[:, :3], self._positions[:, :-3]], dim=1))
        if not agree(packed[:, 3:], self._logits(self._ids[:1, 3:])):
            return "its mask does not start anew where the positions do"
        return None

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
        weights = self._weights | {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        with probing(self._model), _restoring_attributes(self._model), ExitStack() as skipping:
            for name, stand_in in self.skipped.items():
                skipping.enter_context(patched(self._model.get_submodule(name), "forward", stand_in.forward))
            return torch.func.functional_call(self._model, weights, (), inputs).logits


def has_odd_mask(trace: Trace, seq_len: int) -> bool:
    """Whether, at this length, some mask is neither causal nor a sliding window."""
    calls = {id(call.mask): call for call in trace.attention.values()}.values()
    return not all(_is_causal_window(call, seq_len) for call in calls)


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


def _is_causal_window(call: AttentionCall, seq_len: int) -> bool:
    assert call.mask is not None
    window = call.window or seq_len
    queries = torch.cat([torch.linspace(0, seq_len - 1, 64).long(), torch.arange(window - 1, window + 2)])
    queries, keys = queries.clamp(max=seq_len - 1)[:, None], torch.arange(seq_len)[None]
    zero = torch.zeros((1, 1), dtype=torch.long)
    try:
        seen = call.mask["mask_function"](zero, zero, queries, keys)
    except (IndexError, RuntimeError):
        return False
    return bool((seen == ((keys <= queries) & (keys > queries - window))).all())


def _later_half(hidden: Tensor) -> Tensor:
    return hidden.chunk(2, dim=-2)[1].contiguous()


@contextmanager
def _restoring_attributes(model: nn.Module) -> Iterator[None]:
    """Some modules remember their last call, as a cache of rotary tables or a recurrent state."""
    before = {module: dict(vars(module)) for module in model.modules()}
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


def _attend_alone(module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
    """Each token sees only itself, in a way that shows how its query and key were turned by its position."""
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], dim=1) for one in (key, value))
    gate = (query.sum(dim=-1, keepdim=True) + key.sum(dim=-1, keepdim=True)) / query.shape[-1] ** 0.5
    return (value * gate.sigmoid()).transpose(1, 2).contiguous(), None


AttentionInterface.register(_ALONE, _attend_alone)
