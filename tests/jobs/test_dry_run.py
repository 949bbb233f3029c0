"""The batch script, which needs no Slurm to be printed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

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
    assert main([*argv, "+hydra.launcher.srun_args=[-v]", "cluster.dry_run=true"]) == 0
    assert "hydra.launcher.srun_args is not used" in capfd.readouterr().err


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


def script_of(capfd, *words):
    assert main(["cluster=slurm", "cluster.dry_run=true", "data.seq_len=16", *words]) == 0
    return capfd.readouterr().out


def test_a_container_job_runs_python_only_inside_its_step(capfd):
    words = ["cluster.srun.container-image=nvcr.io#nvidia/pytorch:25.10", "cluster.srun.container-mounts=/a:/a,/b:/b"]
    script = script_of(capfd, *words, "cluster.srun.container_writable=true", "cluster.python=/opt/venv/bin/python")
    (srun,) = (shlex.split(line) for line in script.splitlines() if line.startswith("srun "))
    wanted = [
        "--container-image=nvcr.io#nvidia/pytorch:25.10",
        "--container-mounts=/a:/a,/b:/b",
        "--container-writable",
    ]
    assert srun[srun.index(wanted[0]) :][:4] == [*wanted, "/opt/venv/bin/python"]
    assert sys.executable not in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True, timeout=20)


@pytest.mark.parametrize(
    ("option", "line"),
    [("gres=gpu:h100:4,nvme:1", "gres"), ("gpus-per-node=h100:4", "gpus-per-node"), ("gpus=h100:8", "gpus-per-node")],
)
def test_gpus_count_however_they_are_spelt(option, line, capfd):
    found = directives(script_of(capfd, "cluster.nodes=2", f"cluster.sbatch.{option}"))
    assert found["cpus-per-task"] == "32" and "h100:4" in found[line]
    assert [key for key in found if key.startswith("g")] == [line]


def test_the_users_own_memory_stands_wherever_it_is_given(capfd, monkeypatch):
    assert directives(script_of(capfd, "cluster.sbatch.exclusive=true"))["mem"] == "0"
    assert "mem" not in directives(script_of(capfd, "cluster.sbatch.mem-per-cpu=3G"))
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "3G")
    assert "mem" not in directives(script_of(capfd))


def test_a_job_has_room_for_its_background_save_or_is_refused(capfd):
    # 0.8B parameters, of which a save copies 12 bytes each.
    large = [
        "model.config.vocab_size=3200000",
        "model.config.hidden_size=128",
        "model.config.tie_word_embeddings=false",
    ]
    large += ["cluster.gpus_per_node=1"]
    assert int(directives(script_of(capfd, *large))["mem"].removesuffix("G")) * 2**30 > 2 * 12 * 2 * 3200000 * 128
    script_of(capfd, *large, "cluster.mem=8G", "checkpoint.background=false")
    assert main(["cluster=slurm", "cluster.dry_run=true", *large, "cluster.mem=8G"]) == 2
    assert "cluster.mem: the job asks for 8" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("cluster.srun.ntasks=4", "cluster.srun.ntasks: is set by the launcher"),
        ("cluster.python=python'", "is not a command"),
        ("cluster.nodes=2 cluster.sbatch.gpus=3", "cannot share 3 GPUs"),
        ("cluster.gpus_per_node=2 cluster.sbatch.gres=gpu:4", "cluster.sbatch asks for 4"),
    ],
)
def test_options_that_cannot_hold_are_refused(words, said, capfd):
    assert main(["cluster=slurm", "cluster.dry_run=true", *words.split()]) == 2
    assert said in capfd.readouterr().err


@pytest.mark.parametrize("key", ["loss.args", "engine.config"])
def test_settings_that_nothing_reads_are_named(key, capfd):
    assert main(["cluster=slurm", "cluster.dry_run=true", f"{key}.label_smoothing=0.1"]) == 0
    assert f"{key} is not used" in capfd.readouterr().err


def test_the_manuals_elastic_job_is_accepted(capfd):
    page = (Path(__file__).parents[2] / "docs/failures.md").read_text()
    assert main([*shlex.split(re.search(r"launch (cluster=slurm .*)", page)[1]), "cluster.dry_run=true"]) == 0
    assert directives(capfd.readouterr().out)["nodes"] == "6-8"
