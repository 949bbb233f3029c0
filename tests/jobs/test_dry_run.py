"""The batch script, which needs no Slurm to be printed."""

import re

import pytest

from launcher.cli.main import main
from launcher.cluster.slurm.resources import time_limit_seconds


def directives(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.M))


def test_a_gpu_job_is_checked_and_printed_on_a_machine_without_gpus(tmp_path, capfd):
    job = "parallel.mp=4 cluster=slurm cluster.nodes=4 cluster.gpus_per_node=8 cluster.time=12:00:00"
    assert main([*job.split(), "cluster.device=cuda", "cluster.sbatch.exclusive=true", "cluster.dry_run=true"]) == 0
    script = capfd.readouterr().out
    assert script.startswith("#!/bin/bash\n")
    wanted = {"nodes": "4", "gpus-per-node": "8", "time": "12:00:00", "exclusive": "", "signal": "B:USR2@120"}
    assert directives(script).items() >= wanted.items()
    assert not list(tmp_path.iterdir())


def test_points_that_need_different_resources_get_an_array_each(tmp_path, capfd):
    assert main(["-m", "cluster=slurm", "cluster.dry_run=true", "cluster.nodes=1,2", "optim.lr=1,2,3"]) == 0
    scripts = map(directives, capfd.readouterr().out.split("#!/bin/bash")[1:])
    assert [(script["nodes"], script["array"]) for script in scripts] == [("1", "0-2"), ("2", "0-2")]
    assert not list(tmp_path.iterdir())


def test_submitit_settings_become_cluster_settings(capfd):
    habits = "nodes=2 tasks_per_node=4 gpus_per_node=4 cpus_per_task=3 mem_gb=2 partition=a timeout_min=2 gres=x:1"
    argv = ["hydra/launcher=submitit_slurm", *(f"hydra.launcher.{habit}" for habit in habits.split())]
    assert main([*argv, "+hydra.launcher.additional_parameters.mail-type=END", "cluster.dry_run=true"]) == 0
    wanted = {"nodes": "2", "ntasks-per-node": "1", "cpus-per-task": "12", "mem": "2048M", "partition": "a"}
    wanted |= {"time": "2", "signal": "B:USR2@30", "gres": "x:1", "mail-type": "END"}
    assert directives(capfd.readouterr().out).items() >= wanted.items()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("5:30", 330), ("12:00:00", 43200), ("2-12", 216000), ("1-1:30", 91800), ("1-0:0:5", 86405)],
)
def test_times_are_read_as_slurm_reads_them(text, seconds):
    assert time_limit_seconds(text) == seconds


@pytest.mark.parametrize("argv", [['model.name="a\n#SBATCH --hold"'], ["-m", 'hydra.sweep.dir="a\n#SBATCH --hold"']])
def test_a_line_break_in_a_name_adds_no_directive(argv, capfd):
    assert main([*argv, "run.dir=run", "cluster=slurm", "cluster.dry_run=true"]) == 2
    out, err = capfd.readouterr()
    assert "#SBATCH" not in out
    assert "holds a line break" in err
