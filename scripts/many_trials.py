"""The comparison of `launch verify` for many models, on one set of ranks: starting ranks costs more than a trial."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from launcher.cluster import run_ranks
from launcher.config import Config
from launcher.errors import RequestError, RunError, refuse
from launcher.models.blueprint import Blueprint
from launcher.placement import Placement
from launcher.shards.model_plan import ModelPlan
from launcher.topology import Topology
from launcher.training.preflight import model_problems
from launcher.verification.compare import judge
from launcher.verification.recording import record
from launcher.verification.reference import Reference
from launcher.verification.trial import Trial

OK = "ok"
_SECONDS_A_TRIAL = 120


def check_model(config: Config, topology: Topology, blueprint: Blueprint) -> None:
    """Raise what a launch would refuse. A router's loss that it would refuse is turned off in `config` instead."""
    problems = list(model_problems(config, topology.degrees, blueprint))
    if any(problem.key == "train.router_aux_weight" for problem in problems):
        config.train.router_aux_weight = 0.0
    refuse(problem for problem in problems if problem.key != "train.router_aux_weight")


def verify_all(trials: dict[str, Trial], scratch: Path) -> Iterator[tuple[str, str]]:
    """Each name with `OK`, or with what went wrong. All trials take equally many ranks."""
    folders = {name: Path(tempfile.mkdtemp(dir=scratch)) for name in trials}
    left, references = [], {}
    for name, trial in trials.items():
        try:
            references[name] = Reference(trial)
            left.append(name)
        except RequestError as error:
            yield name, f"refused: {error.problems[0].cause.replace(str(scratch) + '/', '')}"
        except RunError as error:
            yield name, f"no tiny model: {error}"
    while left:
        world, failure = trials[left[0]].topology.world, ""
        work = [(trials[name].config, trials[name].blueprint.plan, folders[name]) for name in left]
        try:
            run_ranks(_record_each, work, ranks=world, timeout=_SECONDS_A_TRIAL * len(left), log_dir=folders[left[0]])
        except (RunError, RequestError) as error:
            failure = next(iter(re.findall(r"^\w*Error: .+", str(error), re.MULTILINE)), str(error))
        while left:
            name = left.pop(0)
            metrics = [json.loads(file.read_text()) for file in folders[name].glob("metrics_*.json")]
            if len(metrics) < world:
                yield name, f"FAILS: {failure}"
                break
            verdict = judge(trials[name], folders[name], references[name], metrics)
            worst = max(verdict.findings, key=lambda finding: finding.error)
            yield name, OK if verdict.ok else f"WRONG: the {worst.kind} of {worst.name} is off by {worst.error:.1e}"


def _record_each(placement: Placement, work: list[tuple[Config, ModelPlan, Path]]) -> None:
    for config, plan, folder in work:
        metrics, _ = record(placement, config, plan, folder, None, None)
        (folder / f"metrics_{placement.rank}.json").write_text(json.dumps(metrics))
