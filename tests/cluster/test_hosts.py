"""What a process finds out of its node and its job, with no Slurm command."""

import os
import resource
import subprocess
import sys

import pytest
from torch._inductor.runtime.cache_dir_utils import cache_dir

from launcher.cluster.host import cgroup_limit
from launcher.cluster.sites import find_site
from launcher.cluster.slurm.nodes import node_address
from launcher.cluster.slurm.options import sbatch_environment
from launcher.config import compose, freeze, thaw
from launcher.config.schema.cluster import ClusterConfig

TYPED = {"mail-type": "BEGIN,END", "exclude": "node[01-04]", "comment": "1.10", "nice": "010", "begin": "12:00:00"}


@pytest.mark.parametrize("tool", ["sbatch", "srun"])
def test_options_stay_as_typed_in_overrides_presets_and_the_frozen_config(tool, tmp_path):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/nested.yaml").write_text(f"{tool}:\n" + "".join(f"  {k}: {v}\n" for k, v in TYPED.items()))
    typed = [f"cluster.{tool}.{key}={value}" for key, value in TYPED.items()]
    for words in (typed, [f"--config-dir={tmp_path}", "cluster=nested"]):
        freeze(compose(words), tmp_path / "frozen.yaml")
        assert getattr(thaw(tmp_path / "frozen.yaml").cluster, tool) == TYPED


def test_a_nodes_address_comes_from_slurms_config_or_its_name(tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text("# NodeName=a09 NodeAddr=127.0.0.99\nInclude nodes.conf\n")
    (tmp_path / "nodes.conf").write_text("nodename=a[08-10] CPUs=8 \\\n NodeAddr=127.0.0.[1-3]\nNodeName=localhost\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [node_address(name) for name in ("a09", "localhost")] == ["127.0.0.2", "localhost"]


@pytest.mark.parametrize(("tasks", "site"), [(2, "Peers"), (16, "Torchrun")])
def test_a_containers_hook_does_not_make_one_rank_of_a_node(tasks, site, monkeypatch):
    step = {"JOB_ID": 1, "STEP_ID": 0, "PROCID": 1, "LOCALID": 0, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": 2}
    hook = {"RANK": 1, "WORLD_SIZE": tasks, "MASTER_ADDR": "localhost", "MASTER_PORT": 1}
    for name, value in ({f"SLURM_{name}": value for name, value in step.items()} | hook).items():
        monkeypatch.setenv(name, str(value))
    assert type(find_site(compose([]))).__name__ == site


@pytest.mark.parametrize(
    ("line", "limit"), [("0::", "{}/memory.max"), ("4:memory:", "memory/{}/memory.limit_in_bytes")]
)
def test_the_memory_limit_is_that_of_the_job_above_this_task(line, limit, tmp_path):
    (tmp_path / "cgroup").write_text(f"3:cpuset:/other\n{line}/job/step/task\n")
    for group, value in {"job/step/task": "max", "job/step": "9000", "job": "8000", "other": "1"}.items():
        (tmp_path / limit.format(group)).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / limit.format(group)).write_text(value)
    assert cgroup_limit(tmp_path, tmp_path / "cgroup") == 8000


MANY_CLIENTS = """
import resource
from launcher.cluster.network import LOOPBACK, serve

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 4096))
store = serve(LOOPBACK)
clients = [type(store)(LOOPBACK, store.port) for _ in range(100)]
assert [client.add("count", 1) for client in clients][-1] == 100
"""


@pytest.mark.slow
@pytest.mark.skipif(0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="the hard limit is too low")
def test_the_store_takes_more_ranks_than_the_soft_limit_on_open_files():
    subprocess.run([sys.executable, "-c", MANY_CLIENTS], check=True, timeout=200)


def test_a_job_inherits_the_users_compile_cache_but_not_this_nodes_default(monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    cache_dir()
    assert "TORCHINDUCTOR_CACHE_DIR" in os.environ.keys() - sbatch_environment(ClusterConfig()).keys()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/shared/cache")
    assert sbatch_environment(ClusterConfig())["TORCHINDUCTOR_CACHE_DIR"] == "/shared/cache"
