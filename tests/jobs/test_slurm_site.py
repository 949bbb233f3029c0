"""Real Slurm, set up as large sites are: hidden nodes, counted memory, preemption and small limits."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from launcher.cli.main import main
from launcher.cluster.slurm import commands, submission
from launcher.cluster.slurm.nodes import expand
from launcher.run.status import update_status
from tests.jobs.conftest import needs_slurm
from tests.jobs.plain_user import plain_user
from tests.jobs.runs import assert_matches_one_process, metrics, overrides, paused, status, until, until_step
from tests.jobs.slurm_cluster import STRICT, private_cluster, slurm_says

pytestmark = pytest.mark.usefixtures("slurm")
HELD = ["cluster=slurm", "cluster.sbatch.hold=true", "data.seq_len=16"]
# What each node's task is given by the step that the launcher starts, and what the launcher expects it to be.
SHOW_GPUS = """
import sys
from launcher.cluster.slurm.allocation import current_allocation
from launcher.cluster.slurm.step import start_on_nodes
from launcher.config.schema.cluster import ClusterConfig

print("expects", current_allocation().gpus_per_node(), flush=True)
sys.exit(start_on_nodes(ClusterConfig(python="sh"), ["-c", "echo sees $CUDA_VISIBLE_DEVICES"], 2).wait())
"""


@pytest.fixture(scope="module")
def cluster():
    needs_slurm()
    with private_cluster(STRICT) as conf:
        yield conf


@pytest.fixture(autouse=True)
def _empty_queue(slurm):
    submission._answers.clear()
    yield
    if jobs := listed("ArrayJobID"):
        slurm_says("scancel", *jobs)


@pytest.fixture(scope="module")
def _user(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(cluster))
        patch.setenv("OMP_NUM_THREADS", "1")
        with plain_user() as user:
            yield user


@pytest.fixture
def user(_user, tmp_path):
    _user.run_dir = _user.home / tmp_path.name
    return _user


def listed(field, *filters):
    own = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return slurm_says("squeue", "--noheader", f"--Format={field}:", *filters, env=own).splitlines()


def job_says(run, *fields):
    return [listed(field, "--states=all", f"--jobs={status(run)['slurm_job']}")[0] for field in fields]


def log_of(run):
    return "".join(log.read_text() for log in run.glob("logs/slurm_*.log"))


@contextmanager
def silent_controller(cluster):
    """Yields what wakes it."""
    pid = int((cluster.parent / "slurmctld.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        yield lambda: os.kill(pid, signal.SIGCONT)
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("names", ["n1", "a[08-11,3],b,c[1-2]-x[9-10]", "rack[0-1]n[001-002],gpu-7"])
def test_node_lists_expand_as_slurm_expands_them(names):
    assert expand(names) == slurm_says("scontrol", "show", "hostnames", names).split()


@pytest.mark.parametrize(
    "asked",
    [
        "salloc --ntasks-per-node=2 --gpus-per-task=1",
        "sbatch --ntasks-per-node=2 --gpus-per-task=h100:1",
        "salloc --gres=gpu:h100:2",
        pytest.param("sbatch --gres=gpu:2 --ntasks-per-node=2 --gpu-bind=single:1", marks=pytest.mark.slow),
        pytest.param("salloc --gpus-per-node=h100:2", marks=pytest.mark.slow),
        pytest.param("salloc --gpus=4", marks=pytest.mark.slow),
        pytest.param("sbatch --gpus=4 --gpus-per-task=1 --ntasks=4", marks=pytest.mark.slow),
    ],
)
def test_a_nodes_agent_gets_all_its_gpus_however_they_were_asked_for(asked, user):
    command = [user.python, "-c", SHOW_GPUS]
    if asked.startswith("salloc"):
        said = user.run(*asked.split(), "--nodes=2", *command)
    else:
        job = user.run(*asked.split(), "--nodes=2", "--parsable", f"--wrap={shlex.join(command)}").strip()
        until(lambda: not listed("State"), "the job")
        said = (user.home / f"slurm-{job}.out").read_text()
    assert re.findall(r"^(?:expects|sees).*", said, re.M) == ["expects 2", "sees 0,1", "sees 0,1"], said


def test_a_job_asks_for_the_cpus_and_the_memory_that_fit_the_site(run):
    assert main([*HELD, "cluster.sbatch.gres=gpu:h100:2", f"run.dir={run}"]) == 0
    cpus, memory, gpus = job_says(run, "NumCPUs", "MinMemory", "tres-per-node")
    assert (cpus, gpus) == ("8", "gres:gpu:h100:2")
    assert memory == "10G", "twice the likely need is more than a node has"
    assert "gpus_per_node: 2" in (run / "config.yaml").read_text()


def test_variables_and_an_outer_job_do_not_change_the_job_or_hide_it(run, monkeypatch, capfd):
    typed = {"mail-type": "BEGIN,END", "exclude": "n[2-2]", "comment": "1.10"}
    words = [*HELD, "cluster.time=90", *(f"cluster.sbatch.{key}={value}" for key, value in typed.items())]
    habits = {"SBATCH_TIMELIMIT": "5", "SBATCH_PARTITION": "010", "SBATCH_ARRAY_INX": "0-1", "SQUEUE_PARTITION": "main"}
    for name, value in habits.items():
        monkeypatch.setenv(name, value)
    assert main([*words, f"run.dir={run}"]) == 0
    assert "SBATCH_TIMELIMIT=5 is not used" in capfd.readouterr().err
    assert job_says(run, "TimeLimit", "Partition", "Comment", "ArrayTaskID") == ["1:30:00", "010", "1.10", "N/A"]
    shown = slurm_says("scontrol", "show", "job", status(run)["slurm_job"])
    assert "MailType=BEGIN,END" in shown and "ExcNodeList=n2" in shown
    update_status(run, state="stopped")  # As a preempted job may leave it.
    assert main([*words, f"run.dir={run}"]) == 2
    assert f"Slurm job {status(run)['slurm_job']} uses" in capfd.readouterr().err


def test_a_job_queues_for_drained_nodes(run, capfd):
    slurm_says("scontrol", "update", "nodename=n2", "state=drain", "reason=test")
    try:
        words = ["cluster=slurm", "cluster.nodes=2", f"run.dir={run}"]
        assert main([*words, "cluster.gpus_per_node=2"]) == 0
        assert "will wait for nodes that are down or reserved (" in capfd.readouterr().err
        assert job_says(run, "State", "NumCPUs", "MinMemory") == ["PENDING", "16", "10G"]
        slurm_says("scancel", status(run)["slurm_job"])
    finally:
        slurm_says("scontrol", "update", "nodename=n2", "state=resume")


@pytest.mark.slow
def test_an_impossible_job_is_refused_also_where_nodes_are_hidden(user):
    said = user.run(*user.launch("cluster=slurm", "cluster.gpus_per_node=4", f"run.dir={user.run_dir}"), status=2)
    assert "Slurm refused the job" in said and not listed("State")


def test_a_sweep_above_the_largest_array_goes_in_parts_that_keep_to_its_limit(run):
    words = [*HELD, "cluster.array_parallelism=1", "cluster.sbatch.mail-type=BEGIN,END", f"hydra.sweep.dir={run}"]
    assert main(["-m", *words, "optim.lr=1,2,3"]) == 0
    tasks = [status(run / name)["slurm_job"] for name in "012"]
    assert sorted(slurm_says("squeue", "--noheader", "--array", "--format=%i").split()) == sorted(tasks)
    assert job_says(run / "2", "Dependency")[0].startswith(f"afterany:{tasks[0].partition('_')[0]}")
    assert len(json.loads((run / "sweep.json").read_text())) == 3


@pytest.mark.slow
def test_arrays_with_other_resources_run_in_turn_and_keep_the_users_dependency(run, capfd):
    earlier = slurm_says("sbatch", "--parsable", "--hold", "--wrap=true")
    words = ["-m", *HELD, "cluster.array_parallelism=1", "cluster.time=10,20", f"hydra.sweep.dir={run}"]
    assert main([*words, f"cluster.sbatch.dependency=afterok:{earlier}?afternotok:{earlier}"]) == 2
    assert "cannot add that to a list with `?`" in capfd.readouterr().err and len(listed("State")) == 1
    assert main([*words, f"cluster.sbatch.dependency=afterok:{earlier}"]) == 0
    first = status(run / "0")["slurm_job"].partition("_")[0]
    waits = [re.findall(r"after\w+:\d+", job_says(run / name, "Dependency")[0]) for name in "01"]
    assert waits == [[f"afterok:{earlier}"], [f"afterok:{earlier}", f"afterany:{first}"]]


@pytest.mark.slow
@pytest.mark.parametrize("where", [[], [f"cluster.python={sys.executable}"]], ids=["batch", "step"])
def test_a_job_whose_checkpoints_are_purged_in_the_queue_goes_on_from_the_mirror(where, run, tmp_path):
    words = [f"checkpoint.mirror={tmp_path}/mirror", f"run.dir={run}"]
    assert main(overrides(2, *words)) == 0
    before = metrics(run)
    assert main(overrides(3, *words, *where, "cluster=slurm", "cluster.sbatch.hold=true")) == 0
    shutil.rmtree(run / "checkpoints")
    slurm_says("scontrol", "release", status(run)["slurm_job"])
    until(lambda: not listed("State"), "the job")
    assert status(run)["state"] == "done" and metrics(run)[:2] == before, log_of(run)
    assert_matches_one_process(run, 3)
    assert (tmp_path / "mirror/metrics.jsonl").read_bytes() == (run / "metrics.jsonl").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("wakes_in_time", [True, False])
def test_a_submission_that_times_out_makes_one_job(wakes_in_time, run, cluster, monkeypatch, capfd):
    words = [*HELD, "cluster.mem=4G", f"run.dir={run}"]
    assert main([*words[:-1], "run.dir=another"]) == 0  # Slurm's answer to the test is kept, so sbatch comes next.
    monkeypatch.setattr(commands, "PATIENCE_SECONDS", 60 if wakes_in_time else 0)
    real = commands.send
    with silent_controller(cluster) as wake:

        def wake_after(*command, **more):
            try:
                return real(*command, **more)
            finally:
                if wakes_in_time:
                    wake()

        monkeypatch.setattr(commands, "send", wake_after)
        assert main(words) == (0 if wakes_in_time else 1)
    assert "timed out" in capfd.readouterr().err
    until(lambda: len(listed("State")) == 2, "the job")
    assert main(words) == 2
    assert "uses" in capfd.readouterr().err and len(listed("State")) == 2


@pytest.mark.slow
def test_a_job_leaves_a_folder_that_a_later_launch_has_taken(run, monkeypatch):
    assert main([*HELD, f"run.dir={run}"]) == 0
    job = status(run)["slurm_job"]
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("PATH", str(Path(sys.executable).parent))  # A machine with no squeue.
        assert main(overrides(2, f"run.dir={run}")) == 0
    before = status(run)
    slurm_says("scontrol", "release", job)
    until(lambda: not listed("State"), "the job")
    assert "a later launch has taken" in log_of(run) and status(run) == before


@pytest.mark.slow
def test_a_job_that_lacks_memory_says_so_before_its_first_step(user):
    wide = ["model=tiny", "model.config.vocab_size=100000", "train.steps=1", f"run.dir={user.run_dir}"]
    said = user.run("salloc", "--mem=100M", *user.launch(*wide), status=2)
    assert re.search(r"cluster.mem: the job has 100.*MiB of host memory", said), said
    assert not metrics(user.run_dir)


@pytest.mark.slow
@pytest.mark.parametrize("starter", ["srun --nodes=2", "salloc --nodes=2 --ntasks-per-node=2 --gpus-per-task=1"])
def test_a_user_who_may_not_see_nodes_trains_in_an_allocation(starter, user):
    assert "denied" in user.run("scontrol", "show", "node", "n1", status=1)
    said = user.run(*starter.split(), "--mem=8G", *user.launch(*overrides(2, f"run.dir={user.run_dir}")))
    assert f"on {4 if 'gpus' in starter else 2} ranks over 2 nodes" in said
    assert_matches_one_process(user.run_dir, 2)


@pytest.fixture(params=["bare", "container"])
def placed(request, user):
    """Where Python runs. The container has none of Slurm's commands, and is the only place that has the launcher."""
    if request.param == "bare":
        return []
    runtime = user.home / "runtime"
    python = f"env PATH=/nowhere PYTHONPATH={user.variables['PYTHONPATH']} {user.python}"
    runtime.write_text(f'#!/bin/sh\n[ "$IMAGE" = "a b" ] && exec {python} "$@"\n')
    runtime.chmod(0o755)
    return [f"cluster.python={runtime}", "cluster.srun.export=IMAGE=a b", "cluster.setup=['unset PYTHONPATH']"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_goes_on_through_a_preemption_and_a_silent_controller(placed, user, cluster, capfd):
    run, steps = user.run_dir, 30
    words = overrides(steps, "cluster=slurm", "cluster.nodes=2", *placed, f"run.dir={run}")
    # It is submitted from a task of an array whose memory goes by the CPU.
    outer = {"JOB_NODELIST": "n1", "ARRAY_JOB_ID": "999", "ARRAY_TASK_ID": "2", "MEM_PER_CPU": "50", "STEP_ID": "0"}
    waiting = user.start(*user.launch(*words, "cluster.wait=true"), **{f"SLURM_{k}": v for k, v in outer.items()})
    until(lambda: metrics(run) or waiting.poll() is not None, "the first step", seconds=500)
    with paused(run):
        urgent = slurm_says("sbatch", "--parsable", "-p", "urgent", "-N2", "--exclusive", "--wrap=sleep 600")
        until(lambda: job_says(run, "RestartCnt") == ["1"], "the preemption")
    until(lambda: job_says(run, "State") == ["PENDING"], "the requeue")
    assert re.search(r"stopped by SIGTERM, with step \d+ saved", log_of(run)), log_of(run)
    assert main(words) == 2 and "uses" in capfd.readouterr().err
    reached = len(metrics(run))
    slurm_says("scancel", urgent)

    until_step(run, reached + 1)
    with paused(run) as resume:
        slurm_says("scancel", "--batch", "--signal=USR1", status(run)["slurm_job"])
        time.sleep(2)
        with silent_controller(cluster):
            resume()
            until(lambda: "stopped by SIGUSR1, with step" in log_of(run), "the save")
            time.sleep(10)  # Longer than MessageTimeout.
    assert waiting.wait(500) == 0, waiting.said() + log_of(run)
    assert job_says(run, "State", "RestartCnt") == ["COMPLETED", "2"]
    assert_matches_one_process(run, steps)
