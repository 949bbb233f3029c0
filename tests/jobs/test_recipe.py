"""Epochs and token budgets, the loss before the first step, and the best checkpoint, through the command line."""

import json
import math

import pytest
import yaml

import launcher
from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from launcher.config import compose, thaw
from launcher.data import open_dataset
from launcher.errors import RequestError
from launcher.reporting.runs import read_runs
from launcher.training.callback import Callback
from launcher.training.length import count_steps
from launcher.verification.trial import plan_trial
from tests.api.scripts import launch, results
from tests.jobs.runs import BATCH, MOST_STEPS, assert_matches_one_process, metrics, overrides
from tests.parity.harness import SEQ_LEN, model_folder, rows_file
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows
from tests.training.test_evaluation import plain_loss, validation_file

ROWS = uneven_rows(BATCH * MOST_STEPS, SEQ_LEN, VOCAB)


def words(*more):
    return [word for word in overrides(0, *more) if word != "train.steps=0"]


def tokens_in(samples):
    return sum(len(row["input_ids"]) for row in ROWS[:samples])


def test_epochs_and_then_tokens_on_another_layout_match_one_process(run, capfd):
    common = words(f"run.dir={run}", f"data.validation_path={validation_file()}")
    assert main([*common, "train.epochs=0.01"]) == 0
    assert "train.epochs=0.01 makes 2 steps" in capfd.readouterr().err
    assert main([*common, f"train.tokens={tokens_in(3 * BATCH) + 1}", "parallel.pp=2"]) == 0
    assert_matches_one_process(run, 4)
    lines = metrics(run)
    assert [line["epoch"] for line in lines] == [step / MOST_STEPS for step in range(1, 5)]
    assert [line["total_tokens"] for line in lines] == [tokens_in(step * BATCH) for step in range(1, 5)]

    untrained = pytest.approx(plain_loss(model_folder("llama"), {})[0], rel=1e-5)
    assert [line.get("initial_val_loss") for line in lines] == [untrained, None, None, None]
    assert read_runs(run)[0][0].series("val_loss")[0] == [0, 2, 4]
    assert compose(["--config-path", str(run)]).train.steps == 4

    def steps_for(*more):
        config = compose([*common, *more])
        return count_steps(config, open_dataset(config, VOCAB))

    # The checkpoint has read 16 samples in its 4 steps.
    assert steps_for("train.epochs=0.1") == 12
    assert steps_for("train.epochs=0.1", "train.global_batch=16") == 4 + 2
    assert steps_for(f"train.tokens={tokens_in(16)}") == 4
    assert steps_for("train.epochs=1", f"data.path={rows_file(10)}", "checkpoint.restart_data=true") == 4 + 3
    with pytest.raises(RequestError, match=r"train\.epochs: 0\.01 makes 5 samples, and the checkpoint has read 16"):
        steps_for("train.epochs=0.01")


def test_verify_takes_its_own_steps(tmp_path):
    train = plan_trial(compose(["train.epochs=5", "cluster.device=cpu"]), 2, 4, tmp_path).config.train
    assert (train.steps, train.epochs) == (2, None)


class Scripted(Callback):
    """Puts these in place of the validation losses."""

    def __init__(self, losses):
        self._losses = losses

    def on_step(self, trainer, metrics):
        metrics["val_loss"] = float(self._losses[trainer.step - 1])


def test_the_best_checkpoint_outlives_pruning_and_resumes(run):
    def train_to(steps, *more):
        scripted = [f"callbacks.v._target_={__name__}.Scripted", "callbacks.v.losses=[5,3,nan,3,4,2,6,9]"]
        keeping = ["checkpoint.keep_best=true", "checkpoint.keep=1", f"data.validation_path={validation_file()}"]
        assert main(overrides(steps, f"run.dir={run}", *scripted, *keeping, "eval.at_start=false", *more)) == 0
        kept = sorted(path.name for path in (run / "checkpoints").glob("step_*"))
        return kept, open_checkpoint(run / "checkpoints/best").step

    assert train_to(4) == (["step_2", "step_4"], 2)
    assert "initial_val_loss" not in metrics(run)[0]
    (run / "checkpoints/best").unlink()
    assert train_to(5, "parallel.dp=2") == (["step_2", "step_5"], 2)
    assert train_to(7, "checkpoint.every=1") == (["step_6", "step_7"], 6)
    # A loss of other samples is not held against the earlier ones.
    assert train_to(8, "eval.samples=3") == (["step_8"], 8)


@pytest.mark.slow
def test_the_best_checkpoint_exports_with_the_lowest_loss(run, tmp_path):
    keeping = ["checkpoint.keep_best=true", "checkpoint.keep=1", f"data.validation_path={validation_file()}"]
    assert main(overrides(8, f"run.dir={run}", *keeping, "eval.every=1", "optim.lr=2", "parallel.mp=2")) == 0
    assert main(["export", str(run / "checkpoints/best"), str(tmp_path / "model")]) == 0
    losses = [line["val_loss"] for line in metrics(run)]
    assert min(losses) < losses[-1]
    assert plain_loss(tmp_path / "model", {})[0] == pytest.approx(min(losses), rel=1e-5)


SMALL = ["data=tokens", "data.seq_len=16", "train.global_batch=4", "cluster.device=cpu"]


def test_a_sweep_of_epochs_shows_the_validation_loss_and_finds_its_points_again(run, capfd):
    data = [f"data.path={rows_file(10)}", "data.validation_fraction=0.2", "eval.every=1"]
    argv = ["-m", *SMALL, *data, "train.epochs=1,1.5", f"hydra.sweep.dir={run}"]
    assert main(argv) == 0
    rows = json.loads((run / "sweep.json").read_text())
    assert [row["steps"] for row in rows] == [2, 3]
    losses = [line["val_loss"] for line in metrics(run / "1")]
    assert (rows[1]["val_loss"], rows[1]["best_val_loss"]) == (losses[-1], min(losses))
    assert f"{rows[1]['final_loss']:.4f}    {losses[-1]:.4f}" in capfd.readouterr().out
    assert main(argv) == 0
    assert json.loads((run / "sweep.json").read_text()) == rows


@pytest.mark.slow
def test_optuna_minimises_the_validation_loss(run):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optim.lr=tag(log,interval(1e-3,1))"]
    data = [f"data.path={rows_file(10)}", "data.validation_fraction=0.2", "train.epochs=1"]
    assert main(["-m", *search, *SMALL, *data, "run.sweep_metric=val_loss", f"hydra.sweep.dir={run}"]) == 0
    best = yaml.safe_load((run / "optimization_results.yaml").read_text())["best_value"]
    assert best == min(row["val_loss"] for row in json.loads((run / "sweep.json").read_text())) < math.inf


def own_loop():
    with launcher.connect() as run:
        model = run.parallelize()
        rates = [model.train_step(model.next_batch())["lr"] for _ in model.steps()]
        return run.config.train.steps, rates


@pytest.mark.slow
def test_a_script_that_may_make_its_model_counts_on_the_ranks(tmp_path, capfd):
    settings = [*SMALL, "train.epochs=1.5", "lr_schedule=linear", "optim.lr=1e-3"]
    assert launch(tmp_path, own_loop, *settings) == 2
    assert "train.epochs: the config names no data" in capfd.readouterr().err
    assert launch(tmp_path, own_loop, *settings, f"data.path={rows_file(10)}", "parallel.dp=2") == 0
    assert results(tmp_path) == 2 * [(4, pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4]))]
    assert "step 4/?" in capfd.readouterr().out
    assert thaw(tmp_path / "run/config.yaml").train.epochs == 1.5
