import json
import os
import signal
from pathlib import Path

import pytest

from launcher.cli.main import main
from launcher.config import compose, thaw
from launcher.config.changes import changed
from launcher.planning.plan import make_plan
from launcher.planning.scaling import scaled_costs
from launcher.planning.space import Space
from launcher.start.auto import search_layouts
from launcher.topology.axes import AXES
from launcher.training.callback import Callback
from tests.jobs.conftest import cluster, in_scratch_folder, slurm  # noqa: F401
from tests.planning.test_plan import WIDE, plan_of

TWO = ["cluster.ranks_per_node=2", "cluster.device=cpu", "data.seq_len=32", "train.global_batch=4"]
# These leave dp=2, pp=2 and sharding=2.
NARROW = [*TWO, "parallel.mp=1", "parallel.sep=1", "parallel.cp=1", "train.micro_batch=2", "train.recompute=false"]
ONLY_MP = ["parallel.dp=1", "parallel.pp=1", "parallel.sharding=1", "parallel.sep=1"]


class KilledIfReplicated(Callback):
    """As the kernel ends a process that has run out of memory."""

    def on_step(self, trainer, metrics):
        if trainer.groups.degrees.dp > 1:
            os.kill(os.getpid(), signal.SIGKILL)


class EndsEarly(Callback):
    def on_step(self, trainer, metrics):
        trainer.stopping = True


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


def test_the_search_finds_what_planning_every_layout_does():
    words = [*TWO, "parallel.mp=1", "parallel.sep=1", "train.micro_batch=1", "tune.top=4"]
    words += ["hardware.runtime_mib=0", f"hardware.memory_gib={2 * 2.8 / 1024}"]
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


@pytest.mark.parametrize("layout", ["parallel.sep=2", "parallel.cp=4"])
def test_scaled_costs_lie_just_below_the_traced_ones(layout):
    """Above them, the search would pass over good layouts. Far below, it would trace many bad ones."""
    case = plan_of(f"{WIDE} model.config.num_hidden_layers=1 {layout}").case
    scaled, traced = scaled_costs(case.model, case.config, case.degrees, "cuda")[0], case.microbatch[0]
    assert 0.95 * traced.moved_bytes < scaled.moved_bytes <= traced.moved_bytes


def test_it_says_so_if_nothing_fits(capfd):
    found = tune(capfd, *NARROW, "hardware.memory_gib=0.1", status=1)
    assert found["candidates"] == [] and "the smallest" in found["errors"][0]


def test_a_small_model_on_cpus_is_not_sharded_for_speed(capfd):
    """That of benchmarks/tune_pick.py, whose step takes about a tenth longer when it is sharded."""
    words = ["cluster.ranks_per_node=2", "cluster.device=cpu", "hardware.devices_per_node=2", "data.seq_len=128"]
    words += ["train.global_batch=4", "model.config.hidden_size=192", "model.config.intermediate_size=512"]
    assert tune(capfd, *words, "tune.top=1")["candidates"][0]["degrees"]["dp"] == 2


def test_a_plan_of_the_automatic_layout_exits_0_if_nothing_fits(capfd):
    assert main(["plan", "--json", "parallel=auto", *NARROW, "hardware.memory_gib=0.1"]) == 0
    assert json.loads(capfd.readouterr().out)["fits"] is False


def test_every_layout_for_an_elastic_job_can_shrink(capfd):
    words = ["hardware=h100", "hardware.devices_per_node=1", "cluster.nodes=2", *NARROW[2:], "tune.top=9"]
    stages = [
        {one["degrees"]["pp"] for one in tune(capfd, *words, *more)["candidates"]}
        for more in ([], ["cluster.min_nodes=1"])
    ]
    assert stages == [{1, 2}, {1}]


def test_a_batch_norms_microbatch_is_not_the_searchs_to_choose(capfd):
    own = ["model._target_=tests.planning.models.with_batch_norm", "model.input_shape=[4,3]"]
    found = tune(capfd, *own, "cluster.ranks_per_node=1", "cluster.device=cpu")
    assert "train.micro_batch" in found["fixed"]
    assert all("train.micro_batch=1" in one["overrides"] for one in found["candidates"])


def test_a_batch_norm_that_needs_several_samples_is_named_as_the_cause(capfd):
    assert main(["tune", "model._target_=tests.planning.models.with_batch_norm", "model.input_shape=[4]"]) == 2
    assert "use a group or layer norm" in capfd.readouterr().err


def test_the_advice_where_nothing_fits_is_for_the_smallest_layout(capfd):
    words = ["hardware=h100", "hardware.reserved_gib=0", "hardware.runtime_mib=0", "cluster.gpus_per_node=2"]
    words += ["parallel.mp=2", "train.micro_batch=1", "train.recompute=true", "parallel.sequence_parallel=true"]
    words.append(f"hardware.memory_gib={0.9 * plan_of(' '.join(words)).peak_bytes / 2**30}")
    cause, fix = tune(capfd, *(word for word in words if word != "parallel.mp=2"), *ONLY_MP, status=1)["errors"]
    layout = [word.rstrip(",") for word in f"{cause} {fix}".split() if "=" in word]
    assert "parallel.mp=2" in layout and plan_of(" ".join([*words, *layout])).fits


def test_axes_that_the_order_lacks_are_left_out(capfd):
    found = tune(capfd, *NARROW, "parallel.order=[pp,dp]")
    assert {(one["degrees"]["dp"], one["degrees"]["pp"]) for one in found["candidates"]} == {(2, 1), (1, 2)}


def test_only_the_stages_that_deepspeed_takes_are_valid(capfd):
    hybrid = ["cluster.ranks_per_node=4", "parallel.dp=2", "parallel.sharding=2", "train.global_batch=8"]
    assert tune(capfd, *NARROW, *hybrid, "engine=deepspeed")["valid"] == 1


@pytest.mark.parametrize(
    ("word", "said"), [("hardware=h100", "trials here would run on cpu"), ("cluster.nodes=2", "on 2 nodes")]
)
def test_trials_are_refused_on_other_hardware_than_the_searchs(word, said, capfd):
    assert main(["tune", *NARROW, word, "tune.trials=1"]) == 2
    assert said in capfd.readouterr().err.partition("tune.trials: ")[2]


def test_a_search_in_an_allocation_is_for_all_its_nodes(capfd, monkeypatch):
    for name, value in {"ID": "1", "NODELIST": "n[1-2]", "NUM_NODES": "2"}.items():
        monkeypatch.setenv(f"SLURM_JOB_{name}", value)
    assert tune(capfd, *NARROW, "tune.top=1")["world"] == 4


def test_a_trial_skips_the_runs_extras_and_fails_if_it_has_no_steps_to_time(capfd):
    extras = ["data.validation_path=missing.txt", "profile.steps=[1]", f"callbacks.end._target_={__name__}.EndsEarly"]
    found = tune(capfd, *NARROW, *extras, "tune.trials=1", "tune.top=1", "run.dir=search", status=1)
    assert "before any could be timed" in found["candidates"][0]["trial"]["error"]
    assert not Path("search/trials/0/profiles").exists()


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
