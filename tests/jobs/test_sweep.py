import csv
import json
import os
import re
import shlex
import shutil
import signal
import time

import pytest
import yaml

from launcher.cli.main import main
from launcher.config import compose
from launcher.config.composition import prepare
from launcher.start.hydra_app import App
from launcher.start.request import Request
from launcher.sweep.summary import SweepRow, save_summary
from tests.jobs.runs import (
    BATCH,
    UNHURRIED,
    assert_matches_one_process,
    launch_while,
    metrics,
    overrides,
    paused,
    until_step,
)
from tests.parity.harness import SEQ_LEN
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows
from tests.tasks.harness import words_for


def rows(folder):
    return json.loads((folder / "sweep.json").read_text())


def test_a_sweep_skips_the_impossible_survives_a_failure_and_ends_with_a_table(run, capfd):
    argv = overrides(3, "parallel.mp=64,2", "optim.lr=1e38,0.05", f"hydra.sweep.dir={run}")
    assert main(["-m", *argv]) == 1
    out, err = capfd.readouterr()
    assert err.rindex("skipping") < err.index("training")
    table = {(row["overrides"]["parallel.mp"], float(row["overrides"]["optim.lr"])): row for row in rows(run)}
    assert {point: row["status"] for point, row in table.items()} == {
        ("64", 1e38): "skipped",
        ("64", 0.05): "skipped",
        ("2", 1e38): "failed",
        ("2", 0.05): "done",
    }
    done = table["2", 0.05]
    assert_matches_one_process(run / done["run_dir"], 3)
    steps = metrics(run / done["run_dir"])
    assert done["final_loss"] == steps[-1]["loss"]
    read = sum(len(row["input_ids"]) for row in uneven_rows(3 * BATCH, SEQ_LEN, VOCAB)[BATCH:])
    assert done["tokens_per_second"] == pytest.approx(read / sum(step["step_seconds"] for step in steps[1:]))
    assert re.search(rf"0\.05 +2 +done +{done['final_loss']:.4f} +[\d,]+ +\d+ MiB", out)
    saved = list(csv.DictReader((run / "sweep.csv").open()))
    assert list(saved[0])[:4] == ["optim.lr", "parallel.mp", "status", "final_loss"]
    assert [row["status"] for row in saved] == [row["status"] for row in rows(run)]


def test_a_rerun_finishes_the_unfinished_even_when_the_grid_has_grown(run, capfd):
    def interrupt():
        until_step(run / "1", 2)
        with paused(run / "1"):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)

    argv = overrides(24, UNHURRIED, "optim.lr=0.02,0.05,0.01", f"hydra.sweep.dir={run}")
    assert launch_while(interrupt, ["-m", *argv]) == 130
    assert [row["status"] for row in rows(run)] == ["done", "stopped", "pending"]
    before = metrics(run / "0"), metrics(run / "1")
    command = shlex.split(re.search(r"finish the rest with: launch (.*)", capfd.readouterr().err)[1])
    assert main([*command, "optim.lr=0.01,0.02,0.05"]) == 0
    assert [(row["status"], row["run_dir"][-1]) for row in rows(run)] == [("done", "2"), ("done", "0"), ("done", "1")]
    assert (metrics(run / "0"), metrics(run / "1")[: len(before[1])]) == before
    assert_matches_one_process(run / "1", 24)


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ("parallel.mp=1,2 train.stepz=3", "train.stepz"),
        ("parallel.mp=1,2 run.dir=shared", "would share"),
        ("parallel.mp=1,2 cluster.rendezvous=127.0.0.1:1", "would run the whole sweep"),
        ("parallel.mp=1,2 optim.lr=interval(0,1)", "does not support"),
        ("parallel.mp=1,2 hydra/launcher=joblib", "joblib"),
        ("train.seed=1,2 cluster=slurm cluster.dry_run=true +hydra.job.env_set.FOLD=${train.seed}", "env_set"),
    ],
)
def test_a_wrong_sweep_starts_nothing_and_leaves_nothing(argv, said, tmp_path, capfd):
    assert main(["-m", *argv.split()]) == 2
    err = capfd.readouterr().err
    assert said in err
    assert err.count("error:") == 1
    assert not list(tmp_path.iterdir())


def test_a_named_folder_with_another_run_in_it_is_not_resumed(run, capfd):
    argv = ["-m", f"hydra.sweep.dir={run}", "hydra.sweep.subdir=mp${parallel.mp}"]
    assert main([*argv, *overrides(1)]) == 0
    assert main([*argv, *overrides(1, "train.seed=1")]) == 2
    assert "mp1 holds a run with another config" in capfd.readouterr().err


def test_a_rerun_finds_points_whose_task_the_start_has_settled(run):
    argv = ["-m", *words_for("bert", "train.steps=1"), f"hydra.sweep.dir={run}"]
    assert main(argv) == 0
    assert yaml.safe_load((run / "0/config.yaml").read_text())["model"]["task"] == "sequence_classification"
    before = metrics(run / "0")
    assert main(argv) == 0
    assert [path.name for path in run.iterdir() if path.is_dir()] == ["0"] and metrics(run / "0") == before


def test_a_new_point_does_not_take_a_folder_that_holds_only_a_fetched_checkpoint(run, tmp_path):
    assert main(overrides(1, "optim.lr=0.5", f"run.dir={tmp_path / 'other'}")) == 0
    shutil.copytree(tmp_path / "other/checkpoints", run / "0/checkpoints")
    assert main(["-m", *overrides(2, f"hydra.sweep.dir={run}")]) == 0
    assert_matches_one_process(run / rows(run)[0]["run_dir"], 2)


def test_optuna_minimises_the_final_loss(run):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.seed=1"]
    space = ["optim.lr=tag(log,interval(1e-3,1))", "parallel.mp=1,64"]
    fixed = ["+model=tiny", "train.steps=2", "train.global_batch=2", "data.seq_len=16", "checkpoint.enabled=false"]
    assert main(["-m", *search, *space, *fixed, f"hydra.sweep.dir={run}"]) == 0
    assert {row["status"] for row in rows(run)} == {"done", "skipped"}
    best = min((row for row in rows(run) if row["status"] == "done"), key=lambda row: row["final_loss"])
    results = yaml.safe_load((run / "optimization_results.yaml").read_text())
    assert results["best_value"] == best["final_loss"]
    assert results["best_params"] == {"optim.lr": float(best["overrides"]["optim.lr"]), "parallel.mp": 1}


def test_the_csv_holds_no_formula(tmp_path):
    save_summary(tmp_path, [SweepRow({"key": value}, None) for value in ("=1+1", "-1e-3", "a,b")])
    with (tmp_path / "sweep.csv").open() as file:
        assert [row["key"] for row in csv.DictReader(file)] == ["'=1+1", "-1e-3", "a,b"]


def test_the_command_that_finishes_a_sweep_names_an_odd_folder_so_that_hydra_reads_it():
    folder = "/sweeps/it's lr=1,2 (a)"
    argv = shlex.split(Request(compose(), [], ["-m"], "hydra.sweep.dir", folder).resume)[1:]
    assert App(*prepare(argv, []), []).composed.hydra.sweep.dir == folder
