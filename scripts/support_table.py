"""Verify a tiny model of every causal-LM and image-text type of transformers, and write docs/support.md's table.

python -m scripts.support_table [--resume] [TYPE ...]
"""

import copy
import json
import logging
import sys
import tempfile
import warnings
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from launcher.cluster import warm_up
from launcher.config import Config, compose
from launcher.config.schema.model import ModelConfig
from launcher.errors import RequestError
from launcher.models.architecture import load_architecture
from launcher.models.blueprint import Blueprint
from launcher.shards.model_plan import is_in_layers
from launcher.topology import resolve_topology
from launcher.verification.trial import Trial
from scripts.many_trials import check_model, verify_all
from scripts.support_page import IMAGES, PAGE, REFUSED, TEXT_AXES, UNBUILT, Row, read_rows, with_rows
from scripts.tiny_images import image_trial
from scripts.tiny_models import VOCAB, published_class, published_model, tiny_values

# The axes of a group are tried together, apart from those that the launch refuses.
GROUPS = (
    {"mp": "parallel.mp=2", "pp": "parallel.pp=2"},
    {
        "sharding": "parallel.sharding=2 parallel.sharding_stage=3",
        "ep": "parallel.sharding=2 parallel.ep=2",
        "sep": "parallel.sep=2",
        "cp": "parallel.cp=2",
        "packed": "data.pack=true",
    },
)
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
_MOST_PARAMETERS = 20_000_000
# Ranks keep the threads of every trial's gloo groups, so they are started anew after a few types.
_BATCH = 3


def tiny_blueprint(model_type: str, folder: Path) -> Blueprint:
    """Of a folder that the published class has saved."""
    if not (weights := folder / model_type).exists():
        config = load_architecture(ModelConfig(type=model_type, config=tiny_values(model_type)))
        with torch.device("meta"):
            size = sum(weight.numel() for weight in published_class(model_type).from_config(config).parameters())
        if size > _MOST_PARAMETERS:
            raise ValueError("its default config did not shrink")
        published_model(model_type).save_pretrained(weights)
    return Blueprint(ModelConfig(path=str(weights)))


def trial_of(blueprint: Blueprint, overrides: str, folder: Path) -> Trial:
    """One step on rows of uneven lengths. Raises what a launch would refuse."""
    if not (rows := folder / "rows.jsonl").exists():
        lengths = [21, 4, 13, 7, 18, 3, 9, 21]
        tokens = (torch.randint(3, VOCAB - 2, (n,), generator=torch.Generator().manual_seed(n)) for n in lengths)
        rows.write_text("".join(json.dumps({"input_ids": ids.tolist()}) + "\n" for ids in tokens))
    config = copy.deepcopy(_composed(overrides))
    config.model, config.data.path, config.data.cache_dir = blueprint.config, str(rows), str(folder)
    topology = resolve_topology(config.parallel)
    check_model(config, topology, blueprint)
    return Trial(config, topology, blueprint)


@cache
def _composed(overrides: str) -> Config:
    common = "model=hf data=tokens data.seq_len=21 data.shuffle=false train.steps=1 train.global_batch=4"
    common += " optim=sgd optim.lr=0.5 cluster.device=cpu cluster.timeout=300"
    return compose(list(dict.fromkeys(f"{common} {overrides}".split())))


def tiny_trial(model_type: str, overrides: str, folder: Path) -> Trial:
    return trial_of(tiny_blueprint(model_type, folder), overrides, folder)


def outcomes(types: Sequence[str], overrides: str, folder: Path) -> Iterator[tuple[str, str]]:
    """Each type with `OK`, or with what went wrong, on one layout. Experts are spread where the layout has room."""
    trials = {}
    for model_type in types:
        blueprint = tiny_blueprint(model_type, folder)
        spreads = blueprint.parts.experts and "parallel.sharding=2" in overrides
        trials[model_type] = trial_of(blueprint, f"{overrides} parallel.ep=2" if spreads else overrides, folder)
    return verify_all(trials, folder)


def survey(types: Sequence[str], folder: Path) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    trials: dict[int, dict[str, Trial]] = defaultdict(dict)
    for model_type in types:
        rows[model_type] = row = Row()
        for axes, trial in (*_text_trials(model_type, row, folder), *_image_trials(model_type, row, folder)):
            trials[trial.topology.world][" ".join([model_type, *axes])] = trial
    for of_one_size in trials.values():
        for name, outcome in verify_all(of_one_size, folder):
            model_type, *axes = name.split()
            rows[model_type].record(axes, outcome)
    return rows


def _text_trials(model_type: str, row: Row, folder: Path) -> Iterator[tuple[list[str], Trial]]:
    """Each with the axes that it tries. `row` is told of those that cannot be tried."""
    try:
        blueprint = tiny_blueprint(model_type, folder)
        trial_of(blueprint, "", folder)
    except Exception as error:
        row.record(TEXT_AXES, _why_untried(error))
        return
    row.share = _share_that_mp_splits(blueprint)
    for group in GROUPS:
        if axes := _accepted(blueprint, group, row, folder):
            yield axes, trial_of(blueprint, " ".join(group[axis] for axis in axes), folder)


def _image_trials(model_type: str, row: Row, folder: Path) -> Iterator[tuple[list[str], Trial]]:
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        try:
            yield [IMAGES], image_trial(model_type, " ".join(GROUPS[0].values()), folder)
        except Exception as error:
            row.record([IMAGES], _why_untried(error))


def _why_untried(error: Exception) -> str:
    if not isinstance(error, RequestError):
        return f"{UNBUILT}: {error}"
    problem = error.problems[0]
    is_unbuilt = problem.key == "model.config" or isinstance(error.__cause__, ImportError)
    return f"{UNBUILT if is_unbuilt else REFUSED}: {problem.cause}"


def _accepted(blueprint: Blueprint, group: dict[str, str], row: Row, folder: Path) -> list[str]:
    """The axes that a launch accepts. `row` is told of the others."""
    axes = []
    for axis, overrides in group.items():
        try:
            if axis != "ep" or blueprint.parts.experts or blueprint.parts.routed:
                trial_of(blueprint, overrides, folder)
                axes.append(axis)
        except RequestError as error:
            row.record([axis], f"{REFUSED}: {error.problems[0].cause}")
    return axes


def _share_that_mp_splits(blueprint: Blueprint) -> float:
    """Of the layers' matrices that text reaches."""
    sizes = {True: 0, False: 0}
    for name, cut in blueprint.plan.tensors.items():
        if is_in_layers(cut) and len(blueprint.shapes[name]) > 1 and not cut.get("buffer"):
            sizes["sections" in cut] += prod(blueprint.shapes[name])
    return sizes[True] / max(1, sum(sizes.values()))


def main() -> int:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="run only these, and keep the other rows")
    parser.add_argument("--resume", action="store_true", help="run only the types that have no row")
    flags = parser.parse_args()
    warm_up()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    rows = read_rows(PAGE.read_text()) if flags.types or flags.resume else {}
    types = flags.types or [name for name in TYPES if name not in rows]
    for start in range(0, len(types), _BATCH):
        with tempfile.TemporaryDirectory(prefix="support-") as scratch:
            for model_type, row in survey(types[start : start + _BATCH], Path(scratch)).items():
                rows[model_type] = row.cells()
                print(f"{model_type:28}{' | '.join(row.cells())}", flush=True)
        PAGE.write_text(with_rows(PAGE.read_text(), rows))
    return any(cell in ("WRONG", "FAILS") for cells in rows.values() for cell in cells)


if __name__ == "__main__":
    sys.exit(main())
