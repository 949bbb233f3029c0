"""`launch verify --replay`: a run's next step, as two launches of one step each, wherever the run's config says."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from importlib.resources import files
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any

from launcher.checkpoint import open_checkpoint
from launcher.cluster.launch import Launch
from launcher.cluster.sites import find_site
from launcher.cluster.sites.base import Site
from launcher.conf import GROUPS
from launcher.config import Config, compose, thaw
from launcher.config.changes import changed, value_of
from launcher.config.length import in_steps
from launcher.config.schema.planning import ProfileConfig
from launcher.config.schema.train import EvalConfig, TrackConfig
from launcher.errors import Problem, RequestError, RunError, refuse
from launcher.run.folder import CONFIG, read_metrics
from launcher.shards.model_plan import ModelPlan
from launcher.start.request import Request
from launcher.start.start import prepare_launch

_log = logging.getLogger(__name__)
_TAKE = "launcher.verification.replay.ReplayTake"
# Overrides change the second take alone, except those that say where both run and which samples both read.
_LAYOUT_OF_CLUSTER = ("nodes", "ranks_per_node", "gpus_per_node", "device", "backend", "rotate")
_ALSO_SHARED = ("train.global_batch", "train.seed", "train.dropout", "checkpoint.restart_data", "run.force")
_ONE_STEP = {
    "checkpoint.enabled": False,
    "checkpoint.keep_best": False,
    "checkpoint.weights_only": False,
    "cluster.max_restarts": 0,
    "cluster.min_nodes": None,
    "cluster.wait": True,
}
# If any of these differs, a rank's modules are not called alike in both takes.
_SHAPING = (
    "train.micro_batch",
    "train.deal_by_length",
    "train.padding_free",
    "train.recompute",
    "train.compile",
    "engine.name",
    "model.plan",
)


def replay(run: Path, overrides: Sequence[str], tolerance: float | None = None) -> dict[str, Any] | None:
    """The verdict, as JSON. None after a dry run."""
    if not (run / CONFIG).is_file():
        raise RequestError(
            Problem("--replay", f"{run} is not a run folder: it has no {CONFIG}", "give a run's run.dir")
        )
    frozen, asked = thaw(run / CONFIG), _overridden(run, overrides)
    names_folder = asked.run.dir not in (frozen.run.dir, None)
    scratch = Path(str(asked.run.dir)).expanduser().resolve() if names_folder else run.parent
    scratch /= f"{run.name}-replay-{token_hex(4)}"
    refuse(_problems(run, asked, scratch))
    names_step = asked.checkpoint.resume not in (frozen.checkpoint.resume, "auto", None)
    checkpoint = open_checkpoint(Path(str(asked.checkpoint.resume)).expanduser() if names_step else run)

    second = replace(asked, callbacks={k: v for k, v in asked.callbacks.items() if v != frozen.callbacks.get(k)})
    takes: list[tuple[Site, Launch]] = []
    for name, config in {"first": _first_config(frozen, asked), "second": second}.items():
        # One more step than is taken, so that none of a last step's work is done.
        keys = _ONE_STEP | in_steps(checkpoint.step + 2) | {"checkpoint.resume": str(checkpoint.path.resolve())}
        config = changed(_without_extras(config), keys | {"run.dir": str(scratch / name)})
        site, launch = prepare_launch(Request(config, argv=overrides if takes else ()))
        takes.append((site, replace(launch, resume=None)))
    verdict = _run_takes(takes, tolerance)
    if verdict is None:
        return None
    if frozen.callbacks:
        verdict["notes"].append(f"the run's callbacks are left out: {', '.join(frozen.callbacks)}")
    shutil.rmtree(scratch, ignore_errors=True)
    return verdict | {"checkpoint": str(checkpoint.path), "step": checkpoint.step + 1}


def _overridden(run: Path, overrides: Sequence[str]) -> Config:
    """Hydra finds presets such as `cluster=slurm` only beside the config, so the two are put in one folder."""
    with TemporaryDirectory() as folder:
        shutil.copy(run / CONFIG, folder)
        for group in GROUPS:
            Path(folder, group).symlink_to(str(files("launcher.conf") / group))
        return compose([f"--config-path={folder}", *overrides])


def _problems(run: Path, config: Config, scratch: Path) -> Iterator[Problem]:
    if config.script or config.bench.enabled:
        cause = "only the built-in loop can be replayed, since a script makes its own steps"
        yield Problem("script" if config.script else "bench.enabled", cause, "use `launch verify` without --replay")
    if find_site(config).is_one_of_many:
        cause = "every node or rank that runs this command would start both takes"
        fix = "start it once: locally, in an allocation, or with cluster=slurm and cluster.rendezvous=null"
        yield Problem("--replay", cause, fix)
    if scratch.is_relative_to(run):
        yield Problem("run.dir", f"the takes would write inside {run}", "name a folder outside it, or leave it out")


def _first_config(frozen: Config, asked: Config) -> Config:
    where = [f"cluster.{one.name}" for one in fields(asked.cluster) if one.name not in _LAYOUT_OF_CLUSTER]
    first = changed(frozen, {key: value_of(asked, key) for key in (*where, *_ALSO_SHARED)})
    return replace(first, data=asked.data, hardware=asked.hardware, callbacks={})


def _without_extras(config: Config) -> Config:
    """No tracker, profile or validation, and of the checkpoint's keys only those that bear on a resume."""
    saving = type(config.checkpoint)(restart_data=config.checkpoint.restart_data)
    never = EvalConfig(every=2**62, at_start=False)
    return replace(config, track=TrackConfig(), profile=ProfileConfig(every=0), eval=never, checkpoint=saving)


def _run_takes(takes: Sequence[tuple[Site, Launch]], tolerance: float | None) -> dict[str, Any] | None:
    from launcher.verification.replay_verdict import TAKE_FILE, judge_takes

    (_, first), (_, second) = takes
    same_layout = _layout(first) == _layout(second)
    keeps_dropout = same_layout or all(map(_has_exact_dropout, (first, second)))
    notes = []
    for site, launch in takes:
        take = {"_target_": _TAKE, "same_layout": same_layout, "keeps_dropout": keeps_dropout, "tolerance": tolerance}
        if launch is second:
            take["against"] = str(first.folder)
            if same_layout and second.config.cluster.rotate == first.config.cluster.rotate:
                launch = launch.learning({"cluster.rotate": first.config.cluster.rotate + 1})
        asked = replace(launch.asked, callbacks=launch.asked.callbacks | {"replay_take": take})
        try:
            site.run(replace(launch, asked=asked))
        except RunError as error:
            if not (launch.folder / TAKE_FILE).exists():
                raise RunError(f"{error}\nlogs: {launch.folder / 'logs'}") from None
            notes.append(f"the {launch.folder.name} take then failed: {str(error).splitlines()[0]}")
    if first.config.cluster.dry_run:
        return None

    found = [json.loads((launch.folder / TAKE_FILE).read_text()) for launch in (first, second)]
    losses = [next((step["loss"] for step in read_metrics(launch.folder)), None) for launch in (first, second)]
    if found[0]["dropout"] and not keeps_dropout:
        notes.append(f"dropout is off: {', '.join(found[0]['dropout'])}")
    limits = found[1]["limits"]
    if spared := limits["spared"]:
        notes.append(f"to allow for rounding, the {spared:.0%} of the tokens that differ most are left out")
    described = [
        {"layout": str(launch.topology().degrees), "world": len(take["seats"]), "dtype": take["dtype"], "loss": loss}
        for launch, take, loss in zip((first, second), found, losses, strict=True)
    ]
    summary = {"limits": limits, "same_layout": same_layout, "takes": described, "notes": notes}
    return judge_takes(found[0], found[1], losses) | summary


def _has_exact_dropout(launch: Launch) -> bool:
    from launcher.training.blueprints import blueprint_of
    from launcher.training.dropout import is_exact

    plan = ModelPlan.from_json(launch.model_plan) if launch.model_plan else None
    return is_exact(launch.config, launch.topology().degrees, blueprint_of(launch.config, plan=plan))


def _layout(launch: Launch) -> list[Any]:
    config, topology = launch.config, launch.topology()
    parallel = asdict(config.parallel) | asdict(topology.degrees)
    return [parallel, *(value_of(config, key) for key in _SHAPING)]
