"""All that tensor parallelism splits: blocks, experts and the vocabulary."""

from typing import Any

from torch import nn

from launcher.compat.torch import is_hooked
from launcher.models.analysis.blocks import BlockSearch
from launcher.models.analysis.expert_cuts import expert_cuts
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import Trace
from launcher.models.patterns import SPLIT_STYLES, TABLE, PlanPatterns
from launcher.shards.heads import Section
from launcher.shards.model_plan import Cut

_ELEMENTWISE = ("Mul", "Div", "Add", "Tanh", "ToCopy", "Clone", "Alias", "View", "UnsafeView", "Slice", "Clamp")


class Splits:
    """The result of the search, on the model without adapters."""

    def __init__(self, model: Any, parts: Parts, trace: Trace, patterns: PlanPatterns) -> None:
        self._model, self._parts, self._trace, self._patterns = model, parts, trace, patterns
        search = BlockSearch(model, parts, trace, patterns)
        self.blocks, self.cuts, self.overruled = search.blocks, search.cuts, search.overruled
        self.reasons = search.reasons
        """Why a module is not split."""
        self.experts = [name for name in parts.experts if self._split_experts(name)]
        self.vocabulary = self._split_vocabulary()
        rows = {block.row for block in self.blocks}
        self.unmet_styles = {
            name: style
            for name, style in patterns.styles.items()
            if style in SPLIT_STYLES
            and ("sections" not in self.cuts.get(f"{name}.weight", ()) or (style == "row") != (name in rows))
        }

    def _split_experts(self, name: str) -> bool:
        cuts = expert_cuts(self._model.get_submodule(name))
        if isinstance(cuts, str):
            self.reasons[name] = cuts
        if isinstance(cuts, str) or self._patterns.keeps_whole(name):
            return False
        self.cuts |= {f"{name}.{weight}": cut for weight, cut in cuts.items()}
        return True

    def _split_vocabulary(self) -> bool:
        embedding, head = self._parts.embedding or "?", self._parts.head or "?"
        objection = self._why_not_by_word(embedding, head)
        if objection is None and (doubt := self._doubt_about_words(embedding, head)):
            if self._patterns.insisted >= {embedding, head}:
                self.overruled[head] = doubt
            else:
                objection = doubt
        if objection:
            self.reasons |= dict.fromkeys((embedding, head), objection)
            return False
        for prefix in (embedding, head):
            for name, parameter in self._model.get_submodule(prefix).named_parameters(prefix):
                self.cuts[name] = Cut(dim=0, sections=[Section(units=len(parameter), width=1)])
        return True

    def _why_not_by_word(self, *names: str) -> str | None:
        """What no style can overrule."""
        calls = self._trace.calls
        if any(len(calls.get(name, ())) != 1 for name in names):
            return "the model has no embedding and head that each run once"
        if any(map(self._patterns.keeps_whole, names)):
            return "the embedding or the head has the style replicated"
        if self._patterns.styles.get(names[0]) == TABLE:
            return f"the embedding has the style {TABLE}"
        embedding, head = map(self._model.get_submodule, names)
        if self._trace.logits.shape[-1] == 1:
            return "the head gives one score, and the embedding is split only together with a head of words"
        if not isinstance(embedding, nn.Embedding) or len(list(embedding.parameters())) != 1 or embedding.max_norm:
            return "the embedding is no plain lookup"
        if type(head) is not nn.Linear or calls[names[1]][0].output.shape != self._trace.logits.shape:
            return "the head is no plain linear layer that gives the logits"
        return None

    def _doubt_about_words(self, embedding: str, head: str) -> str | None:
        trace, graph = self._trace, self._trace.graph
        lookup, projection = trace.calls[embedding][0], trace.calls[head][0]
        own = graph.nodes(lookup.output) | graph.nodes(projection.output, [projection.input])
        afterwards = graph.nodes(trace.logits, [projection.output])
        if is_hooked(self._model.get_submodule(head)):
            return "a hook on the head would see only some of the words"
        if graph.exits(own) - {lookup.output.grad_fn, projection.output.grad_fn}:
            return "the model uses the weight of the embedding or of the head elsewhere too"
        is_elementwise = all(node.name().startswith(_ELEMENTWISE) for node in afterwards)
        if not is_elementwise or (trace.logits != trace.logits.flatten()[0]).any():
            return "after the head, the model does not treat every word's logit alike and alone"
        return None
