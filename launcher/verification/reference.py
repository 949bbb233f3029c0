"""The one process: the model as transformers builds it, one document at a time, with no padding and no plugin."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.config import Config
from launcher.data import IGNORED, Samples, open_dataset
from launcher.models import hub
from launcher.models.adapter_names import plain_name
from launcher.models.blueprint import Blueprint
from launcher.models.building import auto_class_of, build_model, experts_option
from launcher.models.exact_draws import ExactDraws
from launcher.models.initialisation import derive_seed
from launcher.models.lora import add_adapters
from launcher.models.named_inputs import NamedInputs
from launcher.models.patterns import PlanPatterns
from launcher.objectives.base import make_objective
from launcher.optim.schedule import learning_rate
from launcher.plugin import plugins_for
from launcher.randomness.keys import BatchKeys, keys_of
from launcher.shards import Box
from launcher.training.batch import objective_rows, real_rows
from launcher.training.dropout import is_exact
from launcher.training.loss import make_loss
from launcher.training.teacher import teacher_config
from launcher.verification.optimizers import PlainOptimizers
from launcher.verification.outputs import PlainOutputs
from launcher.verification.published import load_published
from launcher.verification.recording import comparable_modules, watch_modules
from launcher.verification.routing import ReferenceRouters
from launcher.verification.trial import Trial

_CPU = torch.device("cpu")


class Reference:
    def __init__(self, trial: Trial) -> None:
        self._config, self._blueprint = config, blueprint = trial.config, trial.blueprint
        published = load_published(trial)
        self.model, loaded = published or (build_model(config.model, copy.deepcopy(blueprint.hf_config)), set())
        PlanPatterns(config.model.plan, self.model, blueprint.hf_config.model_type)
        if blueprint.adapted:
            add_adapters(self.model, blueprint.lora, blueprint.adapted)
        self._is_exact = is_exact(config, trial.topology.degrees, blueprint)
        self._keys: BatchKeys | None = None
        """Those of the row that is being trained on, and then of its running document."""
        if self._is_exact:
            ExactDraws(self.model, blueprint.draws.sites, lambda: self._keys, _CPU).finish(blueprint.parts.layers)
        self.model.train(not blueprint.randomness)
        self._loss = make_loss(config.loss, blueprint.labels is None or blueprint.labels.by_token)
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())
        self._trained = {name: one for name, one in self.parameters.items() if name not in blueprint.frozen}
        for name, parameter in self.parameters.items():
            parameter.requires_grad = name in self._trained
        self._dataset = open_dataset(config, blueprint.vocab_size)
        plugins = plugins_for(config, trial.topology.degrees)
        self._custodies = [one for plugin in plugins if (one := plugin.plain_custody(blueprint, self.model))]
        self.buffers_apart = {name: buffer for one in self._custodies for name, buffer in one.buffers.items()}
        self._fill(loaded)
        self._optimizers = PlainOptimizers(config, blueprint, self._trained)
        self.routers = ReferenceRouters(self.model, config, blueprint)
        self._place = (0, 0)
        self._objective = make_objective(config.objective)
        self._teacher = _load_teacher(self._objective.teacher, config) if self._objective.teacher else None
        self._batches = [self._batch(step) for step in range(config.train.steps)]

    @property
    def differences(self) -> Sequence[str]:
        """Metrics like DPO's rewards, long sums less the reference's. They start at 0, but their rounding does not."""
        return self._objective.metrics if self._objective.needs_reference else ()

    def gradients(self, step: int) -> tuple[dict[str, float], dict[str, Tensor]]:
        """The metrics and the gradients of a step, at the present weights."""
        rows_per_example, samples = self._objective.rows_per_example, self._batches[step - 1]
        examples = real_rows(samples, rows_per_example).reshape(-1, rows_per_example)
        total = self._objective.weight(objective_rows(samples.rows(examples.flatten()), torch.from_numpy)) or 1
        metrics: dict[str, float] = defaultdict(float)
        self.model.zero_grad()
        self.model.train(self._is_exact or not self._blueprint.randomness)
        self.routers.begin_step()
        for rows in examples:
            results, router_losses = [], []
            for row in rows.tolist():
                self._keys = BatchKeys(keys_of(row, _CPU, derive_seed(self._config.train.seed, step - 1)))
                if self._blueprint.labels and samples.inputs:
                    for custody in self._custodies:
                        custody.before_row(samples.inputs[row][0])
                    results.append(self._own_loss(samples.inputs[row][0]))
                else:
                    results.append(self._logits(self.model, samples, row))
                router_losses.append(self.routers.row_loss(len(samples.lengths), metrics))
            loss, logged = (results[0], {}) if self._blueprint.labels else self._summed_loss(samples, rows, results)
            for name, value in {"loss": loss, **logged}.items():
                metrics[name] += value.item() / total
            if (term := loss / total + sum(router_losses)).requires_grad:  # Text alone may reach nothing trained.
                term.backward()
        grads = {
            name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for name, p in self._trained.items()
        }
        return metrics | self.routers.load_metrics() | {"grad_norm": norm_of(grads)}, grads

    def update(self, step: int, grads: dict[str, Tensor], norm: float) -> None:
        """`norm` is the ranks' own, since Muon would magnify the last bit in which two clipped gradients differ."""
        clip = self._config.train.clip_norm
        factor = min(1.0, clip / (norm + 1e-6)) if clip else 1.0
        for name, grad in grads.items():
            self.parameters[name].grad = grad * factor
        rate = learning_rate(self._config, step)
        self._optimizers.step(rate)
        for custody in self._custodies:
            custody.update({name: rate * scale for name, scale in self._optimizers.scales_apart.items()})

    @torch.no_grad()
    def adopt(self, weights: dict[str, Tensor]) -> None:
        tensors = self.parameters | self.routers.biases | self.buffers_apart
        for name, values in weights.items():
            tensors[name].copy_(values)

    def activations(self, step: int) -> dict[tuple[str, str], Tensor]:
        """Each comparable module's output and its gradient, as [rows, tokens, width] with NaN on padding."""
        seen: dict[tuple[str, str], Tensor] = {}
        shape = (self._config.train.global_batch * self._objective.rows_per_example, self._config.data.seq_len)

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

    def _batch(self, steps_done: int) -> Samples:
        """Call it while the model has its starting weights."""
        size = self._config.train.global_batch
        samples = self._dataset.take(steps_done * size, size)
        if self._objective.needs_reference:
            with torch.no_grad():
                logits = [self._logits(self.model, samples, row) for row in range(len(samples.lengths))]
            scores = PlainOutputs(samples, logits, self._loss, []).token_logprobs().sum(dim=1)
            samples.columns["reference"] = scores.numpy()
        return samples

    def _summed_loss(
        self, samples: Samples, rows: np.ndarray, logits: list[Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Of one example, with what the objective has logged."""
        example = samples.rows(rows)
        with torch.no_grad():
            taught = [self._logits(self._teacher, samples, row) for row in rows.tolist()] if self._teacher else []
        outputs = PlainOutputs(example, logits, self._loss, taught)
        return self._objective.loss(outputs, objective_rows(example, torch.from_numpy)), outputs.logged

    def _own_loss(self, row: NamedInputs) -> Tensor:
        """A row's sum, for a task that is not read from left to right: by the model's own loss, if it has one."""
        meaning, labels = self._blueprint.labels, torch.tensor(row["labels"])[None]
        assert meaning is not None
        if not isinstance(self.model, PreTrainedModel):
            logits = self.model(**self._arguments(row)).logits
        else:
            labels = labels.long() if meaning.is_a_class else labels.float()
            outputs = self.model(**self._arguments(row), labels=labels)
            if not self._config.loss._target_:
                count = int((labels != IGNORED).sum())
                return outputs.loss * count if count else outputs.logits.sum() * 0
            logits = outputs.logits
        return self._loss(logits[0], labels[0]) if meaning.by_token else self._loss(logits, labels)

    def _arguments(self, row: NamedInputs) -> dict[str, Any]:
        """For that one row. Images have their dim 0 already."""
        assert self._blueprint.inputs is not None
        arguments: dict[str, Any] = {}
        for name in row.keys() - {"labels", *self._blueprint.inputs.unused(row)}:
            if not isinstance(row[name], np.ndarray):
                arguments[name] = [row[name]]
            elif self._blueprint.labels or row.is_by_token(name):
                arguments[name] = torch.tensor(row[name])[None]
            else:
                arguments[name] = torch.tensor(row[name])
        return arguments

    def _logits(self, model: Any, samples: Samples, row: int) -> Tensor:
        """[tokens, words] of a row, each of whose documents runs alone."""
        if samples.inputs:
            given = [self._arguments(one) for one in samples.inputs[row]]
        else:
            length = int(samples.lengths[row])
            starts = [0] if samples.positions is None else np.flatnonzero(samples.positions[row, :length] == 0).tolist()
            spans = pairwise([*starts, length])
            given = [{"input_ids": torch.tensor(samples.input_ids[None, row, start:stop])} for start, stop in spans]
        documents, start = [], 0
        for arguments in given:
            self._place, stop = (row, start), start + arguments["input_ids"].shape[1]
            if self._keys:
                self._keys = BatchKeys(self._keys.rows, (keys_of(range(start, stop), _CPU),))
            documents.append(model(**arguments, use_cache=False).logits[0])
            start = stop
        return torch.cat(documents)

    @torch.no_grad()
    def _fill(self, loaded: set[str]) -> None:
        """Give values to all that `from_pretrained` has not `loaded`."""
        model, blueprint = self._config.model, self._blueprint
        is_ours_to_read = model.path and model.pretrained and not loaded
        pretrained = PretrainedWeights(model.path, blueprint) if model.path and is_ours_to_read else None
        tensors = self.model.state_dict() | self.buffers_apart
        for name, shape in blueprint.shapes.items():
            if pretrained and name in pretrained:
                pretrained.read_into(name, Box.whole(shape), tensors[name])
            elif plain_name(name) not in loaded or blueprint.starts_from_adapter(name):
                tensors[name].copy_(blueprint.initial_values(name, Box.whole(shape)))


def _load_teacher(path: str, config: Config) -> Any:
    blueprint = Blueprint(teacher_config(config, path).model, trains=False)
    options = {"trust_remote_code": config.model.trust_remote_code, **experts_option(blueprint.model)}
    auto = auto_class_of(blueprint.config, blueprint.hf_config)
    return auto.from_pretrained(hub.weights_folder(path, None), dtype=torch.float32, **options).eval()


def norm_of(tensors: dict[str, Tensor]) -> float:
    return sum(tensor.double().square().sum().item() for tensor in tensors.values()) ** 0.5
