"""Whether rows of keyword arguments give together what each gives alone, tried with the low-rank probe."""

from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.patching import patched
from launcher.models.analysis.low_rank_probe import agree, made_up_weights, probe_model
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import Trace
from launcher.models.image_text import RowCut, why_not_cut
from launcher.models.inputs import ModelInputs
from launcher.models.labels import MULTI_LABEL, REGRESSION, Labels
from launcher.models.named_inputs import IGNORED, NamedInputs
from launcher.models.stand_ins import SkippedLayer

# Attention runs at its real size, which in a tower is large.
_TOWER_LAYERS, _LAST_LAYERS = 1, 4


class RowProbe:
    def __init__(self, model: Any, trace: Trace, parts: Parts, inputs: ModelInputs) -> None:
        self._model, self._trace, self._inputs, self._weights = model, trace, inputs, made_up_weights(model)
        *towers, last = parts.stacks
        skipped = [*(name for tower in towers for name in tower[_TOWER_LAYERS:]), *last[_LAST_LAYERS:]]
        calls = {name: trace.calls[name][0] for name in skipped}
        self._skipped = {
            name: SkippedLayer(model.get_submodule(name), call.result)
            for name, call in calls.items()
            if call.keeps_shape
        }

    def run(self, arguments: dict[str, Any]) -> Any:
        return probe_model(self._model, self._weights, self._skipped, arguments)

    def alone(self, row: NamedInputs) -> Tensor | None:
        """The row's logits. None if the model's code does not run with made-up weights, so that nothing can be told."""
        try:
            logits = self.run(self._inputs.of(row)).logits[0]
        except Exception:
            return None
        return logits if logits.isfinite().all() else None

    def differs_together(self, rows: list[NamedInputs], masked: bool) -> str | None:
        expected = [self.alone(row) for row in rows]
        if any(logits is None for logits in expected):
            return None
        arguments = self._inputs.of(*rows, masked=masked)
        try:
            together = self.run(arguments).logits
        except Exception as error:
            return f"it raises {type(error).__name__}: {error}"
        for found, logits in zip(together, expected, strict=False):
            assert logits is not None
            if not agree(found[tuple(map(slice, logits.shape))], logits):
                return "its logits depend on the padding, or on the other rows"
        return None

    def differs_when_cut(self, text_model: str) -> str | None:
        """For an image-text model in which no token sees another: some tokens of the example, packed behind itself."""
        row, inputs = self._inputs.example, self._inputs
        if reason := why_not_cut(text_model, self._trace.calls[text_model][0], row.tokens):
            return reason
        mine = torch.arange(1, 2 * row.tokens, 3)
        cut = RowCut(torch.arange(row.tokens).repeat(2)[None], mine)
        packed = inputs.arguments(inputs.join_with_images([[row, row]], 2 * row.tokens, masked=False), torch.tensor)
        expected = self.run(inputs.of(row)).logits[:, mine % row.tokens]
        with self._model.get_submodule(text_model).register_forward_pre_hook(
            lambda _, args, kwargs: (args, cut.apply(kwargs)), with_kwargs=True
        ):
            found = self.run(packed).logits
        return None if agree(found, expected) else "what its images add to a token depends on the rest of the row"

    def has_other_loss(self, row: NamedInputs, meaning: Labels) -> bool:
        """Whether the model's own loss is not the mean over the labels that training takes from its logits."""
        if (logits := self.alone(row)) is None:
            return False
        labels, logits = torch.tensor(row["labels"]), logits.float()
        if meaning.problem in (REGRESSION, MULTI_LABEL):
            labels = labels.float()
            loss = nn.functional.mse_loss if meaning.problem == REGRESSION else nn.BCEWithLogitsLoss()
            ours = loss(logits, labels.view_as(logits))
        else:
            labels = labels.long()
            ours = nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED)
        arguments = self._inputs.of(row)
        if "decoder_input_ids" not in row:
            arguments.pop("decoder_input_ids", None)
        # The model's loss would write down what kind of labels it has met.
        with patched(self._model.config, "problem_type", getattr(self._model.config, "problem_type", None)):
            theirs = self.run(arguments | {"labels": labels[None]}).loss
        return theirs is not None and not agree(ours, theirs)
