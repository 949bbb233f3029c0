"""What a start learns goes into its record, and the record reaches every rank."""

import json
import sys
from copy import deepcopy
from dataclasses import replace

import pytest

from launcher.cluster.launch import Launch, read_launch
from launcher.cluster.lifecycle import freeze_launch
from launcher.config import compose, thaw
from launcher.errors import Problem, RequestError
from launcher.start.request import Request
from launcher.start.start import prepare_launch
from tests.ports import free_ports

QUICK = ["cluster.device=cpu", "data.seq_len=16", "train.global_batch=2", "train.steps=1"]
PLAN = {"blocks": {f"layers.{index}": {"why": "x" * 100} for index in range(3000)}}


def test_a_start_leaves_the_requests_config_unchanged(run):
    request = Request(compose([*QUICK, "parallel=auto", "cluster.ranks_per_node=2", f"run.dir={run}"]))
    before = deepcopy(request.asked)
    site, launch = prepare_launch(request)
    site.run(launch)
    assert request.asked == request.config == launch.asked == before
    assert launch.learnt["parallel.auto"] is False
    assert thaw(run / "config.yaml") == launch.config != before


def test_an_allocations_nodes_and_gpus_are_learnt(run, monkeypatch):
    for name, value in {"JOB_ID": 1, "JOB_NODELIST": "n[1-2]", "JOB_NUM_NODES": 2, "GPUS_PER_NODE": "h100:4"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    words = ["train.global_batch=16", f"run.dir={run}"]
    _, launch = prepare_launch(Request(compose(words)))
    assert launch.learnt == {"cluster.nodes": 2, "cluster.gpus_per_node": 4}
    assert launch.asked == compose(words)
    _, launch = prepare_launch(Request(compose(words), argv=["cluster.nodes=1"]))
    assert launch.topology().world == 4


@pytest.mark.parametrize(("earlier", "later"), [(PLAN, None), (None, PLAN), (PLAN, {})])
def test_a_job_reads_the_model_plan_of_the_last_start_that_was_not_refused(earlier, later, run):
    launch = Launch(compose([f"run.dir={run}"]), {}, 1, model_plan=earlier)
    with freeze_launch(launch):
        (run / "metrics.jsonl").touch()
    with pytest.raises(RequestError), freeze_launch(replace(launch, model_plan=later)):
        assert read_launch(run, has_devices=False).model_plan == later
        raise RequestError(Problem("train.steps", "only a rank can tell", "ask for something else"))
    assert read_launch(run, has_devices=False).model_plan == earlier


# Only the leader checks, so only it has the plan to begin with. The ranks write down what they are given.
NODE = """
import json, sys
from dataclasses import replace
from pathlib import Path

from launcher.cli.main import main
from launcher.cluster import node
from launcher.cluster.sites import joined
from launcher.start import start

def check(request, site, check=start.check):
    print("checked")
    return replace(check(request, site), model_plan=json.loads(Path("plan.json").read_text()))

def run_rank(placement, launch):
    given = {"plan": launch.model_plan, "config": repr(launch.config.parallel), "auto": launch.config.parallel.auto}
    (launch.folder / f"given_{placement.rank}.json").write_text(json.dumps(given))
    placement.store.set(f"written/{placement.rank}", "1")
    if placement.rank == 0:  # It may be serving the store.
        placement.store.wait(["written/1"])

start.check, node.run_rank, joined.run_rank = check, run_rank, run_rank
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("site", ["torchrun", pytest.param("peers", marks=pytest.mark.slow)])
def test_followers_get_the_leaders_choice_and_model_plan(site, tmp_path, commands):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    (port,) = free_ports(1)
    command = [sys.executable, "-c", NODE, *QUICK, "parallel=auto"]
    if site == "torchrun":
        env = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}"]
        nodes = [commands.start(*env, f"RANK={rank}", *command) for rank in range(2)]
    else:
        words = ["cluster.nodes=2", "cluster.ranks_per_node=1", f"cluster.rendezvous=127.0.0.1:{port}"]
        nodes = [commands.start(*command, *words) for _ in range(2)]
    assert [node.wait(200) for node in nodes] == [0, 0], nodes[0].said() + nodes[1].said()
    assert sum("checked" in node.said() for node in nodes) == 1
    (run,) = tmp_path.glob("outputs/*/*")
    given = {"plan": PLAN, "config": repr(thaw(run / "config.yaml").parallel), "auto": False}
    assert [json.loads((run / f"given_{rank}.json").read_text()) for rank in range(2)] == [given, given]
