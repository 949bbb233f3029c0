import json
import os
import signal
from pathlib import Path

import pytest

from launcher.cli.main import main
from launcher.config import compose, thaw
from launcher.jobs.auto import search_layouts
from launcher.planning.plan import changed, make_plan
from launcher.planning.space import AXES, Space
from launcher.training.callback import Callback
from tests.jobs.conftest import cluster, in_scratch_folder, slurm  # noqa: F401
from tests.planning.test_plan import plan_of

TWO = ["cluster.ranks_per_node=2", "cluster.device=cpu", "data.seq_len=32", "train.global_batch=4"]
# These leave dp=2, pp=2 and sharding=2.
NARROW = [*TWO, "parallel.mp=1", "parallel.sep=1", "parallel.cp=1", "train.micro_batch=2", "train.recompute=false"]


class KilledIfReplicated(Callback):
    """As the kernel ends a process that has run out of memory."""

    def on_step(self, trainer, metrics):
        if trainer.groups.degrees.dp > 1:
            os.kill(os.getpid(), signal.SIGKILL)


def tune(capfd, *words, status=0):
    assert main(["tune", "--json", *words]) == status
    return json.loads(capfd.readouterr().out)


def test_candidates_are_ranked_keep_what_is_fixed_and_paste_into_a_plan(capfd):
    words = ["hardware=a100", "parallel.mp=2", "train.micro_batch=1", "tune.top=3", "train.recompute=false"]
    candidates = tune(capfd, *words)["candidates"]
    assert len(candidates) == 3
    assert [one["step_seconds"] for one in candidates] == sorted(one["step_seconds"] for one in candidates)
    for one in candidates:
        assert {"parallel.mp=2", "train.micro_batch=1"} <= set(one["overrides"]) and one["reason"]
    pasted = plan_of(" ".join(["hardware=a100", *candidates[-1]["overrides"]]))
    assert (pasted.case.degrees.world, pasted.seconds.total) == (8, candidates[-1]["step_seconds"])


def test_the_search_finds_what_planning_every_layout_does(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    words = [*TWO, "parallel.mp=1", "parallel.sep=1", "train.micro_batch=1", "tune.top=4"]
    words += ["hardware.runtime_mib=0", f"hardware.memory_gib={2 * 2.4 / 1024}"]
    config = compose(words)
    search = search_layouts(config, words)
    space = Space(config, search.nodes, search.model, search.fixed)
    plans = [
        make_plan(changed(config, sizes | choice | saving), search.nodes, search.model)
        for degrees in space.degrees()
        for sizes in [{f"parallel.{axis}": getattr(degrees, axis) for axis in AXES}]
        for choice in space.choices(degrees)
        for saving in space.savings(degrees)
    ]
    assert search.valid == len(plans)
    assert not min(plans, key=lambda plan: plan.seconds.total).fits
    assert all(candidate.plan.fits for candidate in search.candidates)
    assert search.candidates[0].plan.seconds.total == min(plan.seconds.total for plan in plans if plan.fits)


def test_it_says_so_if_nothing_fits(capfd):
    found = tune(capfd, *NARROW, "hardware.memory_gib=0.1", status=1)
    assert found["candidates"] == [] and "the smallest" in found["errors"][0]


def test_fixed_keys_that_allow_no_layout_are_refused(capfd):
    assert main(["tune", *TWO, "parallel.mp=3"]) == 2
    assert "parallel" in capfd.readouterr().err


def test_trials_outlive_a_killed_rank_and_the_winner_is_a_config(capfd):
    killer = f"callbacks.killer._target_={__name__}.KilledIfReplicated"
    found = tune(capfd, *NARROW, killer, "tune.trials=2", "tune.steps=3", "run.dir=search")
    first, last = found["candidates"][0], found["candidates"][-1]
    assert first["trial"]["step_seconds"] > 0
    assert "parallel.dp=2" in last["overrides"] and "SIGKILL" in last["trial"]["error"]
    best = compose(["--config-path", str(Path(found["config"]).parent)])
    assert best == compose([*NARROW, killer, *first["overrides"]])


def test_parallel_auto_trains_with_the_best(capfd):
    best = tune(capfd, *NARROW)["candidates"][0]["overrides"]
    assert main(["parallel=auto", *NARROW, "train.steps=1", "checkpoint.enabled=false", "run.dir=run"]) == 0
    assert thaw("run/config.yaml").parallel == compose([*NARROW, *best]).parallel
    assert Path("run/metrics.jsonl").read_text().count("\n") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_trials_on_slurm(capfd):
    found = tune(capfd, *NARROW, "cluster=slurm", "tune.trials=2", "tune.steps=3", "run.dir=search")
    assert all(one["trial"]["step_seconds"] > 0 for one in found["candidates"][:2])
    assert thaw(found["config"]).cluster.name == "slurm"
