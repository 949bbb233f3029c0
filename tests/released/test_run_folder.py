"""Folders that the first release wrote: a run at mp=2 after step 2, and jobs that it had queued."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

from launcher.cli.main import main
from tests.jobs.conftest import cluster, in_scratch_folder, slurm  # noqa: F401
from tests.jobs.runs import metrics, status, until
from tests.jobs.slurm_cluster import slurm_says
from tests.released.samples import RELEASED, WORDS, released_losses, unpack


def losses(run):
    return pytest.approx([step["loss"] for step in metrics(run)], rel=1e-5)


def test_its_own_resume_command_goes_on_to_the_same_losses(tmp_path):
    run = unpack("run", tmp_path)
    before = metrics(run)
    assert main([*shlex.split(status(run)["resume"])[1:], "train.steps=4"]) == 0
    assert metrics(run)[:2] == before
    assert losses(run) == released_losses()


def test_it_reshards_and_goes_on_from_there(tmp_path):
    assert main(["reshard", str(unpack("run", tmp_path)), "pp2", "parallel.pp=2"]) == 0
    assert main([*WORDS, "parallel.pp=2", "train.steps=4", "checkpoint.resume=pp2", "run.dir=later"]) == 0
    assert losses(tmp_path / "later") == released_losses()[2:]


def test_it_reports(tmp_path):
    run = unpack("run", tmp_path)
    assert main(["report", str(run)]) == 0
    assert "mp=2" in (run / "report.html").read_text()


def test_it_exports_the_same_weights(tmp_path):
    assert main(["export", str(unpack("run", tmp_path)), "model"]) == 0
    expected = load_file(RELEASED / "exported.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), expected, rtol=0, atol=0)


def run_script(folder):
    slurm_says("sbatch", folder / "logs/slurm_1.sh")
    until(lambda: not slurm_says("squeue", "--noheader"), "the job")
    return "".join(log.read_text() for log in folder.glob("logs/slurm_*.log"))


@pytest.mark.usefixtures("slurm")
def test_a_job_that_it_queued_starts(tmp_path):
    run = unpack("queued", tmp_path)
    said = run_script(run)
    assert status(run)["state"] == "done", said
    assert losses(run) == released_losses()


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_a_sweep_that_it_queued_starts_and_fills_its_table(tmp_path):
    sweep = unpack("queued_sweep", tmp_path)
    said = run_script(sweep)
    rows = json.loads((sweep / "sweep.json").read_text())
    assert [row["final_loss"] for row in rows] == pytest.approx(2 * released_losses()[-1:], rel=1e-5), said
