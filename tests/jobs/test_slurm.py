"""Jobs on a private cluster of real Slurm."""

import json
import re
import shlex
import time

import pytest

from launcher.cli.main import main
from launcher.config import thaw
from tests.jobs.runs import (
    LAUNCH,
    MOST_STEPS,
    assert_matches_one_process,
    launch_while,
    metrics,
    overrides,
    paused,
    ranks_of,
    status,
    until,
    until_step,
)
from tests.jobs.slurm_cluster import slurm_says

pytestmark = pytest.mark.usefixtures("slurm")
STEPS = 24
HELD = ["cluster=slurm", "cluster.sbatch.hold=true"]


def job_says(run, form):
    return slurm_says(
        "squeue", "--noheader", "--states=all", f"--Format={form}:500", "--jobs", status(run)["slurm_job"]
    )


def test_a_two_node_job_that_is_warned_saves_requeues_and_matches_one_process(run, capfd):
    def warn():
        until_step(run, 3)
        with paused(run):
            slurm_says("scancel", "--batch", "--signal=USR2", status(run)["slurm_job"])
            time.sleep(1.5)

    layout = ["parallel.mp=2", "parallel.pp=2", "cluster.nodes=2", "cluster.gpus_per_node=2"]
    assert launch_while(warn, overrides(STEPS, *layout, "cluster=slurm", "cluster.wait=true", f"run.dir={run}")) == 0
    assert (job_says(run, "State"), job_says(run, "RestartCnt"), job_says(run, "NumNodes")) == ("COMPLETED", "1", "2")
    assert f"step {STEPS}/{STEPS}" in capfd.readouterr().out
    (log,) = run.glob("logs/slurm_*.log")
    assert re.search(r"stopped by SIGUSR2, with step \d+ saved", log.read_text())
    assert_matches_one_process(run, STEPS)
    assert ranks_of(run) == {}


def test_a_sweep_is_one_array_whose_failed_point_shows_as_failed(run, capfd):
    sweep = overrides(3, "optim.lr=0.05,1e38", "parallel.mp=2,64", f"hydra.sweep.dir={run}")
    assert main(["-m", *sweep, "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=30"]) == 0
    assert len(re.findall(r"Submitted Slurm job \d+, an array of 2", capfd.readouterr().out)) == 1
    assert main(["-m", *sweep, "cluster=slurm"]) == 0
    assert "Submitted" not in capfd.readouterr().out, "points that are in the queue are left to it"
    until(lambda: not slurm_says("squeue", "--noheader"), "the array")
    rows = json.loads((run / "sweep.json").read_text())
    assert [row["status"] for row in rows] == ["done", "skipped", "failed", "skipped"]
    assert [job_says(run / name, "State") for name in "02"] == ["COMPLETED", "FAILED"]
    assert job_says(run / "0", "TimeLimit") == "30:00"
    assert_matches_one_process(run / "0", 3)


def test_values_reach_slurm_as_text_and_the_config_is_frozen(tmp_path, capfd):
    comment = 'it\'s "50%" $HOME `id` a\\b #x'
    run = tmp_path / "my 'run' $1 100%j"
    preset = tmp_path / "cluster/site.yaml"
    preset.parent.mkdir()
    sbatch = f"sbatch:\n  comment: {json.dumps(comment)}\n  job-name: no\n  hold: true\n"
    preset.write_text(f"name: slurm\ntime: 12:00:00\npartition: 010\nmem: 2G\ncpus_per_node: 3\n{sbatch}")
    assert main([f"--config-dir={tmp_path}", "cluster=site", f"run.dir={run}"]) == 0
    job = status(run)["slurm_job"]
    assert f"Submitted Slurm job {job}\n  log:  {run}/logs/slurm_{job}.log" in capfd.readouterr().out
    preset.write_text("time: 1")
    seen = [job_says(run, form) for form in ("Comment", "Name", "TimeLimit", "Partition", "MinMemory", "NumCPUs")]
    assert seen == [comment, "no", "12:00:00", "010", "2G", "3"]
    assert thaw(run / "config.yaml").cluster.time == "12:00:00"
    assert main([*HELD, f"run.dir={run}"]) == 2
    assert f"Slurm job {job} uses" in capfd.readouterr().err
    slurm_says("scancel", job)


def test_a_job_that_ends_before_its_run_ends_the_wait_and_logs_to_an_odd_folder(tmp_path, capfd):
    run = tmp_path / "my 'run' $1 100%j"
    setup = "cluster.setup=['#SBATCH --nodes=2','echo set up','exit 3']"
    assert main(["cluster=slurm", "cluster.wait=true", setup, f"run.dir={run}"]) == 1
    assert "ended as FAILED" in capfd.readouterr().err
    assert (run / f"logs/slurm_{status(run)['slurm_job']}.log").read_text() == "set up\n"
    assert job_says(run, "NumNodes") == "1"


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("cluster.partition=nowhere", "Slurm refused the job: invalid partition"),
        ("cluster.gpus_per_node=4", "Slurm refused the job"),
        ("cluster.account=a\n#SBATCH --nodes=2", "cluster.account: 'a\\n#SBATCH --nodes=2' holds a line break"),
        ("cluster.time=12h", "cluster.time: '12h' is not a time"),
        ("cluster.sbatch.ntasks=4", "use cluster.ranks_per_node"),
        ("parallel.mp=16", "parallel.mp"),
    ],
)
def test_a_wrong_job_is_refused_before_it_queues(override, said, tmp_path, capfd):
    assert main([*HELD, override]) == 2
    assert said in capfd.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(run, capfd):
    def cancel():
        until_step(run, 3)
        slurm_says("scancel", status(run)["slurm_job"])

    argv = overrides(MOST_STEPS, "cluster=slurm", "cluster.nodes=2", "cluster.wait=true", f"run.dir={run}")
    assert launch_while(cancel, argv) == 1
    assert (job_says(run, "State"), status(run)["state"]) == ("CANCELLED", "stopped")
    assert (run / f"checkpoints/step_{len(metrics(run))}").exists()


@pytest.mark.slow
def test_slurms_own_time_limit_warning_saves_and_requeues(run):
    # The warning is asked for two minutes ahead and may come one more early, so the run gets at least a minute.
    assert main(["cluster=slurm", "cluster.time=4", "train.steps=1000000", f"run.dir={run}"]) == 0
    until(lambda: job_says(run, "RestartCnt") == "1", "the requeue")
    slurm_says("scancel", status(run)["slurm_job"])
    assert (run / f"checkpoints/step_{len(metrics(run))}").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("least", "requeues"), [(1, "0"), (2, "1")])
def test_a_job_that_loses_its_first_nodes_agent_shrinks_if_it_may_and_else_requeues(least, requeues, run):
    def kill_agent():
        until_step(run, 5)
        assert job_says(run, "NumNodes") == "2"
        ranks_of(run)[0].parent().parent().kill()

    nodes = ["cluster.nodes=2", f"cluster.min_nodes={least}", "cluster.node_timeout=8", "checkpoint.every=2"]
    assert launch_while(kill_agent, overrides(60, "cluster=slurm", *nodes, "cluster.wait=true", f"run.dir={run}")) == 0
    assert job_says(run, "RestartCnt") == requeues
    assert_matches_one_process(run, 60)


@pytest.mark.slow
@pytest.mark.parametrize(
    "starter",
    [
        "salloc --nodes=2 --ntasks-per-node=4",
        "sbatch --wait --nodes=2 --cpus-per-task=2 --wrap",
        "srun --nodes=2",
        "srun --nodes=2 --ntasks-per-node=2",
    ],
)
def test_a_launch_inside_an_allocation_uses_it(starter, tmp_path, commands):
    command = [*LAUNCH, *overrides(3, "parallel.mp=2")]
    launch = commands.start(*starter.split(), *([shlex.join(command)] if "--wrap" in starter else command))
    assert launch.wait(250) == 0, launch.said()
    (run,) = tmp_path.glob("outputs/*/*")
    assert thaw(run / "config.yaml").cluster.nodes == 2
    assert_matches_one_process(run, 3)
