"""Verify a tiny model of every causal-LM and image-text type of transformers, and write the table in docs/models.md.

python -m scripts.support_table [--layouts N ...] [--results FILE] [--update] [TYPE ...]
"""

import json
import logging
import re
import sys
import tempfile
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from launcher.cluster import warm_up
from launcher.config import compose
from launcher.config.schema.model import ModelConfig
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.topology import resolve_topology
from launcher.training.preflight import model_problems
from launcher.verification.trial import Trial
from scripts.many_trials import OK, verify_all
from scripts.tiny_models import VOCAB, published_model, tiny_values

# Each takes four ranks.
LAYOUTS = {
    "mp=2 x pp=2": "parallel.mp=2 parallel.pp=2",
    "sep=2 x cp=2, packed": "parallel.sep=2 parallel.cp=2 data.pack=true",
    "sharding=2 x mp=2 by sequence, ep=2 if it has experts": (
        "parallel.sharding=2 parallel.sharding_stage=3 parallel.mp=2 parallel.sequence_parallel=true"
    ),
}
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
_PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_MOST_PARAMETERS = 20_000_000
_BATCH = 16


def tiny_trial(model_type: str, overrides: str, folder: Path) -> Trial:
    """One step from saved weights, on rows of uneven lengths. Raises what a launch would refuse."""
    blueprint = Blueprint(ModelConfig(type=model_type, config=tiny_values(model_type)))
    rows, weights = folder / "rows.jsonl", folder / model_type
    if not rows.exists():
        lengths = [21, 4, 13, 7, 18, 3, 9, 21]
        tokens = (torch.randint(3, VOCAB - 2, (n,), generator=torch.Generator().manual_seed(n)) for n in lengths)
        rows.write_text("".join(json.dumps({"input_ids": ids.tolist()}) + "\n" for ids in tokens))
    common = f"model=hf data=tokens data.path={rows} data.cache_dir={folder} data.seq_len=21 data.shuffle=false"
    common += " train.steps=1 train.global_batch=4 optim=sgd optim.lr=0.5 cluster.device=cpu cluster.timeout=120"
    config = compose([*common.split(), *overrides.split()])
    config.model = ModelConfig(path=str(weights))
    if blueprint.parts.experts and config.parallel.sharding == 2:
        config.parallel.ep = 2
    topology = resolve_topology(config.parallel)
    problems = list(model_problems(config, topology.degrees, blueprint))
    if any(problem.key == "train.router_aux_weight" for problem in problems):
        config.train.router_aux_weight = 0.0
    if problems := [problem for problem in problems if problem.key != "train.router_aux_weight"]:
        raise RequestError(*problems)
    if sum(map(prod, blueprint.shapes.values())) > _MOST_PARAMETERS:
        raise ValueError("its default config did not shrink")
    if not weights.exists():
        published_model(model_type).save_pretrained(weights)
    return Trial(config, topology, Blueprint(config.model))


def outcomes(types: Sequence[str], overrides: str, folder: Path) -> Iterator[tuple[str, str]]:
    """Each type with `OK`, or with what stood in the way."""
    for start in range(0, len(types), _BATCH):
        trials = {}
        for model_type in types[start : start + _BATCH]:
            try:
                trials[model_type] = tiny_trial(model_type, overrides, folder)
            except RequestError as error:
                problem = error.problems[0]
                is_unbuilt = problem.key == "model.config" or isinstance(error.__cause__, ImportError)
                cause = "it does not run on text alone" if "on text alone" in problem.cause else problem.cause
                yield model_type, f"{'no tiny model' if is_unbuilt else 'refused'}: {cause}"
            except Exception as error:
                yield model_type, f"no tiny model: {error}"
        for model_type, outcome in verify_all(trials, folder):
            whole = outcome == OK and "parallel.pp" in overrides and _kept_whole(trials[model_type].blueprint)
            yield model_type, f"{OK}: {whole}" if whole else outcome


def _kept_whole(blueprint: Blueprint) -> str:
    cuts, layers = blueprint.plan.tensors, "|".join(map(re.escape, blueprint.parts.layers))
    names = (
        match[1]
        for name, shape in blueprint.shapes.items()
        if (match := re.match(rf"(?:{layers})\.([^.]+)", name)) and len(shape) > 1 and min(shape) > 8
        if not cuts[name].keys() & {"sections", "in_block", "buffer"}
    )
    return ", ".join(dict.fromkeys(names))


def table(results: dict[str, dict[str, str]]) -> str:
    def cell(outcome: str) -> str:
        return outcome.partition(":")[0]

    layouts = [layout for layout in LAYOUTS if layout in results]
    types = sorted({model_type for column in results.values() for model_type in column})
    unbuilt = [name for name in types if cell(results[layouts[0]].get(name, "")) == "no tiny model"]
    lines = [
        f"| transformers {transformers.__version__} | {' | '.join(layouts)} | Notes |",
        "|---|---" + "|---" * len(layouts) + "|",
    ]
    counts = [sum(cell(outcome) == OK for outcome in results[layout].values()) for layout in layouts]
    lines.append(f"| **Verified, of {len(types)} types** | {' | '.join(f'**{count}**' for count in counts)} | |")
    for name in (name for name in types if name not in unbuilt):
        seen = [results[layout].get(name, "not run") for layout in layouts]
        notes = (
            f"mp keeps {why} whole" if kind == OK else " ".join(why.split(": ")[-1].split()).replace("|", "/")
            for kind, _, why in (outcome.partition(": ") for outcome in seen)
            if why
        )
        lines.append(f"| `{name}` | {' | '.join(map(cell, seen))} | {'; '.join(dict.fromkeys(notes))} |")
    if missing := [name for name in TYPES if name not in types]:
        lines += ["", f"Not run: {', '.join(f'`{name}`' for name in missing)}."]
    if unbuilt:
        lines += ["", f"The script makes no tiny model that runs of: {', '.join(f'`{name}`' for name in unbuilt)}."]
    return "\n".join([*lines, ""])


def read_table(text: str) -> dict[str, dict[str, str]]:
    """The results that `table` would write `text` from."""
    header, _, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in re.findall(r"(?m)^\|.*", text))
    if header[0] != f"transformers {transformers.__version__}":
        raise SystemExit(f"the table is of {header[0]}, and {transformers.__version__} is installed: run all types")
    results: dict[str, dict[str, str]] = {layout: {} for layout in header[1:-1]}
    for name, *cells, notes in rows:
        whole = re.match(r"mp keeps (.+?) whole(; )?", notes)
        for index, (column, cell) in enumerate(zip(results.values(), cells, strict=True)):
            why = notes[whole.end() if whole else 0 :] if cell != OK else whole[1] if whole and not index else ""
            if cell != "not run":
                column[name.strip("`")] = f"{cell}: {why}" if why else cell
    unbuilt = re.findall(r"`(.+?)`", text.partition("no tiny model that runs of")[2])
    results[header[1]] |= dict.fromkeys(unbuilt, "no tiny model")
    return results


def _page() -> tuple[str, str, str]:
    """The text ahead of the table, the table, and the text behind it."""
    before, start, rest = _PAGE.read_text().partition("<!-- support table -->\n")
    old, end, after = rest.partition("<!-- end -->")
    return before + start, old, end + after


def main() -> int:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="only these")
    parser.add_argument("--update", action="store_true", help="with types: write their cells, and keep the others")
    parser.add_argument("--layouts", type=int, nargs="*", default=range(len(LAYOUTS)), help="columns, from 0")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps results, so that a later call goes on")
    flags = parser.parse_args()
    warm_up()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    results = json.loads(flags.results.read_text()) if flags.results and flags.results.exists() else {}
    if flags.update:
        results = read_table(_page()[1])
    with tempfile.TemporaryDirectory(prefix="support-") as scratch:
        for layout in (list(LAYOUTS)[index] for index in flags.layouts):
            column = results.setdefault(layout, {})
            types = flags.types or [name for name in TYPES if name not in column]
            for model_type, outcome in outcomes(types, LAYOUTS[layout], Path(scratch)):
                print(f"{layout:56}{model_type:28}{outcome}", flush=True)
                column[model_type] = outcome
                if flags.results:
                    flags.results.write_text(json.dumps(results, indent=1))
    if flags.update or not flags.types:
        before, _, after = _page()
        _PAGE.write_text(before + table(results) + after)
    return any(outcome.startswith(("WRONG", "FAILS")) for column in results.values() for outcome in column.values())


if __name__ == "__main__":
    sys.exit(main())
