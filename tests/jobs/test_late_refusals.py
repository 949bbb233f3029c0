"""A request that is refused after the run folder has been written to."""

from contextlib import suppress
from unittest.mock import Mock

import pytest

from launcher.cli.main import main
from launcher.cluster.slurm import queue
from launcher.errors import Problem, RequestError
from launcher.run.status import read_status
from launcher.training.callback import Callback

QUICK = ["cluster.device=cpu", "data.seq_len=16", "train.global_batch=1"]


class RefusesSecondStart(Callback):
    def on_start(self, trainer):
        if trainer.step:
            raise RequestError(Problem("train.steps", "only a rank can tell", "ask for something else"))


@pytest.fixture
def refusing_sbatch(tmp_path, monkeypatch):
    """It passes the script when asked to test it, as it does where a limit on queued jobs is reached meanwhile."""
    (tmp_path / "sbatch").write_text('#!/bin/sh\n[ "$1" = --test-only ] && exit\necho QOSMaxSubmitJob >&2; exit 1\n')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def test_a_job_that_slurm_refuses_is_not_left_queued(run, refusing_sbatch):
    assert main([*QUICK, "cluster=slurm", f"run.dir={run}"]) == 2
    assert read_status(run).state == "failed" and "QOSMaxSubmitJob" in read_status(run).error


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError("Cannot allocate memory")])
def test_an_sbatch_that_never_answers_leaves_nothing_queued(run, refusing_sbatch, monkeypatch, failure):
    monkeypatch.setattr(queue, "submit", Mock(side_effect=failure))
    with suppress(type(failure)):
        main([*QUICK, "cluster=slurm", f"run.dir={run}"])
    assert read_status(run).state == "failed" and "sbatch gave no job id" in read_status(run).error


def test_a_refusal_leaves_the_earlier_runs_config_and_status(run, refusing_sbatch):
    words = [*QUICK, f"run.dir={run}", "cluster.timeout=100", f"callbacks.no._target_={__name__}.RefusesSecondStart"]
    assert main([*words, "train.steps=1"]) == 0
    before = {name: (run / name).read_text() for name in ("config.yaml", "status.json")}
    for cluster in ("slurm", "local"):
        assert main([*words, "train.steps=2", f"cluster={cluster}"]) == 2
        assert {name: (run / name).read_text() for name in before} == before
