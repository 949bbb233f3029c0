"""From a training request to a run that this machine can check, and a note on each thing that was changed."""

import copy
import json
import random
import re
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import psutil
import torch

from launcher.comm.device import device_type
from launcher.config import Config, tasks
from launcher.config.changes import changed
from launcher.config.checks import batch_problems
from launcher.config.length import in_steps
from launcher.config.schema.data import DataConfig
from launcher.config.schema.model import ModelConfig
from launcher.data import IGNORED
from launcher.data.task import with_task
from launcher.errors import Problem, RequestError, refuse
from launcher.models.architecture import random_settings
from launcher.models.blueprint import Blueprint
from launcher.models.building import build_model
from launcher.objectives.base import objective_class
from launcher.optim.groups import without_idle_patterns
from launcher.plugin import lay_out, plugins_for
from launcher.topology import Degrees, Topology, requested_ranks, resolve_topology
from launcher.topology.axes import DATA_AXES, LAYER_AXIS, TOKEN_AXES, WEIGHT_AXES
from launcher.topology.choices import fitting_order
from launcher.training.blueprints import blueprint_of
from launcher.training.dropout import is_exact
from launcher.training.objective_checks import teacher_blueprint
from launcher.training.preflight import model_problems
from launcher.verification.shrink import like, shrink_degrees, smaller_architecture, text_section

_MOST_PARAMETERS = 200_000_000
_MOST_TOKENS = 256
_MOST_WARM_UP_STEPS = 2
# The one process holds this many fp32 copies of the model, and each replica five more.
_REFERENCE_COPIES = 12


@dataclass
class Trial:
    config: Config
    topology: Topology
    blueprint: Blueprint
    notes: list[str] = field(default_factory=list)
    half_precision: str | None = None
    """What the request computes in, if that is not fp32 and this machine can."""


def plan_trial(request: Config, steps: int, most_ranks: int, folder: Path) -> Trial:
    """Raises what training would refuse, except for the batch: verification chooses its own."""
    topology = resolve_topology(request.parallel, requested_ranks(request))
    request = with_task(request)
    asked, blueprint = topology.degrees, blueprint_of(request)
    problems = [*model_problems(request, asked, blueprint), *batch_problems(request, asked.data_parallel_size)]
    is_off = blueprint.randomness and not is_exact(request, asked, blueprint)
    if is_off:
        # Dropout is about to be switched off, but training would still refuse it where it does now.
        model = _with_values(request.model, dict.fromkeys(random_settings(blueprint.hf_config, blueprint.task), 0.0))
        request = replace(request, model=replace(model, lora=replace(model.lora, dropout=0.0)))
        request = changed(request, {"train.dropout": "fast"})
    refuse(problem for problem in problems if problem.key != "train.global_batch")

    trial = Trial(copy.deepcopy(request), topology, blueprint)
    trial.notes += [f"training would refuse this batch: {problem.cause}" for problem in problems]
    if blueprint.randomness:
        trial.notes.append(f"dropout is {'off' if is_off else 'on'}: {', '.join(blueprint.randomness)}")
    if request.script:
        trial.notes.append("the script is not run: this checks the config's model and data")
    if asked.world > most_ranks:
        _shrink_layout(trial, most_ranks)
    _pin_degrees(trial)
    if _too_large(trial):
        _shrink_model(trial, asked, stages=len(lay_out(blueprint.plan, request, asked).stage_ranks))
    _shorten(trial, asked)
    trial.blueprint = blueprint_of(trial.config)
    if request.objective.teacher and (trial.blueprint.vocab_size != blueprint.vocab_size or _teacher_too_large(trial)):
        _shrink_teacher(trial, folder)
    trial.config = changed(trial.config, in_steps(steps))
    _shorten_warm_up(trial)
    _keep_matching_groups(trial)
    _choose_batch(trial)
    _ask_plugins(trial)
    _choose_data(trial, folder, resized=trial.blueprint.vocab_size != blueprint.vocab_size)
    _choose_devices(trial)
    return trial


def _with_values(model: ModelConfig, values: dict[str, object]) -> ModelConfig:
    return replace(model, config=model.config | values)


def _shrink_layout(trial: Trial, most_ranks: int) -> None:
    asked, parallel = trial.topology.degrees, trial.config.parallel
    degrees = shrink_degrees(asked, trial.blueprint, most_ranks)
    parallel.order = fitting_order(parallel.order, degrees)
    if degrees.size(LAYER_AXIS) != asked.size(LAYER_AXIS):
        parallel.stage_layers = None
    trial.topology = Topology(degrees, parallel.order)
    trial.notes.append(f"{asked} on {asked.world} ranks is scaled down to {degrees} on {degrees.world}")


def _pin_degrees(trial: Trial) -> None:
    trial.config.parallel = replace(trial.config.parallel, **vars(trial.topology.degrees))


def _too_large(trial: Trial) -> bool:
    parameters, degrees = sum(map(prod, trial.blueprint.shapes.values())), trial.topology.degrees
    copies = _REFERENCE_COPIES + 5 * degrees.size(*DATA_AXES)
    return parameters > _MOST_PARAMETERS or 4 * parameters * copies > 0.6 * psutil.virtual_memory().total


def _shrink_model(trial: Trial, asked: Degrees, stages: int) -> None:
    blueprint, config = trial.blueprint, trial.config
    if config.model._target_:
        cause, fix = "the model is too large for this machine", "give smaller sizes, with model.pretrained=false"
        raise RequestError(Problem("model.args", cause, fix))
    degrees = trial.topology.degrees
    new_stages = len(lay_out(blueprint.plan, config, degrees).stage_ranks)
    changes = smaller_architecture(blueprint, asked, degrees, (stages, new_stages))
    before = blueprint.hf_config.get_text_config().to_dict()
    config.model = replace(_with_values(config.model, changes), pretrained=False)
    if blueprint.starting_adapter:
        # Its tensors do not fit the smaller model, so new adapters take their places.
        patterns = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in blueprint.adapted))
        config.model.lora = replace(
            blueprint.lora, path=None, target_modules=patterns, dropout=config.model.lora.dropout
        )
    config.parallel.stage_layers = None
    try:
        trial.blueprint = blueprint_of(config)
    except RequestError as error:
        raise RequestError(_cannot_shrink(error.problems[0].cause)) from error
    if _too_large(trial):
        raise RequestError(_cannot_shrink("it is still too large"))
    shown = [key for key, value in changes.items() if isinstance(value, int) and not key.endswith("_token_id")]
    trial.notes.append(
        "the model is scaled down, with random weights: "
        + ", ".join(f"{key} {before.get(key.removeprefix('text_config.'), 'more')} -> {changes[key]}" for key in shown)
    )


def _teacher_too_large(trial: Trial) -> bool:
    teacher = teacher_blueprint(trial.config, str(trial.config.objective.teacher), trial.blueprint)
    copies = 1 + trial.topology.degrees.size(*DATA_AXES)
    return 4 * sum(map(prod, teacher.shapes.values())) * copies > 0.3 * psutil.virtual_memory().total


def _shrink_teacher(trial: Trial, folder: Path) -> None:
    if trial.config.model._target_:
        raise RequestError(Problem("objective.teacher", "is too large for this machine", "verify with a smaller one"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        build_model(trial.config.model, copy.deepcopy(trial.blueprint.hf_config)).save_pretrained(folder / "teacher")
    trial.config.objective.teacher = str(folder / "teacher")
    trial.notes.append("the teacher is a second model like the student, with other random weights")


def _cannot_shrink(why: str) -> Problem:
    cause = f"the model is too large for this machine, and scaling it down failed: {why}"
    return Problem("model.config", cause, "give smaller sizes under model.config, with model.pretrained=false")


def _shorten(trial: Trial, asked: Degrees) -> None:
    config, degrees, length = trial.config, trial.topology.degrees, trial.config.data.seq_len
    if length <= _MOST_TOKENS or trial.blueprint.task == tasks.IMAGE_TEXT:  # An image's tokens cannot be cut.
        return
    before, after = (2 * one.size(*TOKEN_AXES, *WEIGHT_AXES) for one in (asked, degrees))
    config.data.seq_len = like(length, before, after, least=_MOST_TOKENS // 2)
    trial.notes.append(f"data.seq_len {length} -> {config.data.seq_len}")
    whole = trial.blueprint.hf_config
    if (window := getattr(whole.get_text_config(), "sliding_window", None)) and window < length:
        shorter = max(2, window * config.data.seq_len // length)
        key = f"{section}.sliding_window" if (section := text_section(whole)) else "sliding_window"
        config.model = _with_values(config.model, {key: shorter})
        trial.notes.append(f"sliding_window {window} -> {shorter}")


def _shorten_warm_up(trial: Trial) -> None:
    """The first updates of a long warm-up are smaller than the weights' rounding, so a wrong one would pass."""
    if (steps := trial.config.lr_schedule.warmup_steps) > _MOST_WARM_UP_STEPS:
        trial.config = changed(trial.config, {"lr_schedule.warmup_steps": _MOST_WARM_UP_STEPS})
        trial.notes.append(f"lr_schedule.warmup_steps {steps} -> {_MOST_WARM_UP_STEPS}")


def _keep_matching_groups(trial: Trial) -> None:
    optim = without_idle_patterns(trial.config.optim, trial.blueprint)
    if optim != trial.config.optim:
        trial.config.optim = optim
        trial.notes.append("the patterns of optim.groups that match nothing in the smaller model are left out")


def _choose_batch(trial: Trial) -> None:
    """The fewest microbatches that the layout takes, but at least two, so that gradients accumulate."""
    train, degrees = trial.config.train, trial.topology.degrees
    train.micro_batch = min(train.micro_batch, 2)
    if trial.config.objective._target_:
        train.micro_batch = 2  # The one process takes an example at a time, so this shows a loss that does not add up.
    for microbatches in range(
        max(2, -(-4 // degrees.data_parallel_size // train.micro_batch)), 4 * degrees.size(LAYER_AXIS) + 5
    ):
        train.global_batch = microbatches * train.micro_batch * degrees.data_parallel_size
        if not (problems := list(model_problems(trial.config, degrees, trial.blueprint))):
            return
    refuse(problems)


def _ask_plugins(trial: Trial) -> None:
    for plugin in plugins_for(trial.config, trial.topology.degrees):
        if settings := plugin.trial_settings():
            trial.config = changed(trial.config, settings)
            shown = " ".join(f"{key}={value}" for key, value in settings.items())
            trial.notes.append(f"so that a few steps reach all that {type(plugin).__name__} does, they take {shown}")


def _choose_data(trial: Trial, folder: Path, resized: bool) -> None:
    config, data = trial.config, trial.config.data
    if (data.path or data.mixture or data._target_) and not resized:
        data.validation_path = None
        return
    if trial.blueprint.inputs:
        cause = f"a model for {trial.blueprint.task} is checked on its own rows, and the request names none"
        raise RequestError(Problem("data", cause, "name the data, as for training"))
    objective = objective_class(config.objective)
    if objective.columns:
        cause = f"the objective reads {objective.columns[0]}, for which there are no random values"
        raise RequestError(
            Problem("data.path", cause, "name the data, and a model small enough to keep its vocabulary")
        )
    chance, vocab, path = random.Random(config.train.seed), trial.blueprint.vocab_size, folder / "rows.jsonl"

    def tokens(row: int) -> dict[str, list[int]]:
        ids = [chance.randrange(vocab) for _ in range(chance.randint(2, data.seq_len) if row % 2 else data.seq_len)]
        ids[-1] = vocab - 1
        labelled = (len(ids), 1, chance.randint(1, len(ids)))[row % 3]
        return {"input_ids": ids, "labels": [IGNORED] * (len(ids) - labelled) + ids[-labelled:]}

    with path.open("w") as file:
        for row in range(2 * config.train.global_batch * config.train.steps):
            example = (
                {"chosen": tokens(row), "rejected": tokens(row + 1)} if objective.rows_per_example == 2 else tokens(row)
            )
            file.write(json.dumps(example) + "\n")
    config.data = DataConfig("tokens", str(path), seq_len=data.seq_len, shuffle=False, pack=data.pack)
    config.data.cache_dir = str(folder / "cache")
    trial.notes.append("the samples are random tokens with very unequal label counts")


def _choose_devices(trial: Trial) -> None:
    config, world = trial.config, trial.topology.world
    cluster = config.cluster
    enough = torch.cuda.device_count() >= (1 if cluster.backend == "gloo" else world)
    if cluster.device != "cpu" and not enough:
        if cluster.device == "cuda":
            trial.notes.append("the ranks run on CPUs with gloo, for lack of GPUs")
        cluster.device, cluster.backend = "cpu", "gloo"
    cluster.name, cluster.nodes, cluster.ranks_per_node, cluster.device = "local", 1, world, device_type(cluster)
    if config.train.precision == "auto" and cluster.device == "cuda":
        config.train.precision = "bf16"
    if (precision := config.train.precision) in ("bf16", "fp16"):
        runs_here = not any(model_problems(config, trial.topology.degrees, trial.blueprint))
        trial.half_precision = precision if runs_here else None
        then = f"; one more step then runs in {precision}" if runs_here else ""
        trial.notes.append(f"it compares in fp32, since rounding to 16 bits would hide a fault of a few percent{then}")
    config.train.precision = "fp32"
    config.run.dir = None
