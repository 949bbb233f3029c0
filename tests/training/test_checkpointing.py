"""Whole runs that stop and continue."""

import json
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from launcher.checkpoint import folders, newest_checkpoint
from launcher.cluster import run_ranks
from launcher.config import compose
from launcher.errors import RequestError, RunError
from launcher.topology import resolve_topology
from launcher.training.callback import Callback
from launcher.training.loop import train
from launcher.training.preflight import preflight
from tests.checkpoint.helpers import (
    DATA,
    assert_equal,
    contents,
    flip,
    launch,
    manifest,
    tensors_of,
    truncate,
    weights_of,
)
from tests.parity.harness import SEQ_LEN, assert_close, expand, model_folder, parity_config, reference
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows

SMALL = "model.config.num_hidden_layers=2 data.seq_len=16 train.global_batch=4 train.micro_batch=2 cluster.device=cpu"


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, metrics):
        trainer.stopping = trainer.step == self.step


class NoteSamples(Callback):
    def on_start(self, trainer):
        self.rows, take = {}, trainer.reader.take

        def noting(place, next_place):
            rows, samples = take(place, next_place)
            for row, ids, length in zip(rows.tolist(), samples.input_ids, samples.lengths, strict=True):
                self.rows[trainer.step, place + row] = ids[:length].tolist()
            return rows, samples

        trainer.reader.take = noting


def rank_life(placement, config, callbacks):
    samples = NoteSamples()
    train(config, placement, [samples, *callbacks])
    return samples.rows


def small(run_dir, overrides=""):
    return compose(expand(f"{SMALL} run.dir={run_dir} {overrides}"))


def check(config):
    preflight(config, resolve_topology(config.parallel))


def run(config, *callbacks):
    """Returns the rows that were trained on, by (steps done before, place in the data)."""
    check(config)
    Path(config.run.dir).mkdir(exist_ok=True)
    ranks = run_ranks(rank_life, config, callbacks, ranks=resolve_topology(config.parallel).world, timeout=240)
    return {place: row for rows in ranks for place, row in rows.items()}


def logged(run_dir, key="loss"):
    return [json.loads(line)[key] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def saved(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def last(run_dir):
    return newest_checkpoint(run_dir).path


DENSE = ["dp=2 mp=2", "pp=3", "sharding=3 sharding_stage=3", "engine=deepspeed sharding=2 sharding_stage=2", "mp=4"]
MOE = ["ep=2", "cp=2 ep=2 pp=2", "cp=2", "ep=4 mp=2"]
FURTHER = ["engine=deepspeed sharding=3 sharding_stage=3", "sep=2 sharding=2", "pp=2 schedule=zero_bubble mp=2"]
FURTHER += ["engine=deepspeed sharding=2 mp=2", "sharding=2 offload=true", "pp=2 schedule=interleaved dp=3", "dp=1"]


@pytest.mark.parametrize(
    ("model", "layouts"),
    [("llama", DENSE), ("qwen2_moe", MOE), pytest.param("gpt2", FURTHER, marks=pytest.mark.slow)],
    ids=["dense", "moe", "further"],
)
def test_one_run_through_many_layouts_matches_an_unbroken_plain_loop(model, layouts, tmp_path):
    path, steps, batch, rows = model_folder(model), 2 * len(layouts), 12 if layouts is FURTHER else 6, {}
    for leg, layout in enumerate(layouts, 1):
        rows |= run(parity_config(path, f"{layout} run.dir={tmp_path}", batch, steps, optim="adamw"), StopAt(2 * leg))
        assert newest_checkpoint(tmp_path).step == 2 * leg

    expected = reference(path, batch, steps, optim="adamw")
    in_order = enumerate(uneven_rows(batch * steps, SEQ_LEN, VOCAB))
    assert rows == {(index // batch, index): row["input_ids"] for index, row in in_order}
    assert logged(tmp_path, "step") == list(range(1, steps + 1))
    assert logged(tmp_path) == pytest.approx([step.loss for step in expected], rel=1e-4)
    assert logged(tmp_path, "grad_norm") == pytest.approx([step.grad_norm for step in expected], rel=1e-4)
    assert_close(weights_of(last(tmp_path)), expected[-1].weights, "the last value")


@pytest.mark.parametrize(
    "layout",
    [
        "mp=2 train.precision=fp16",
        pytest.param(
            "sharding=2 sharding_stage=3 train.precision=bf16 optim=sgd optim.momentum=0.9", marks=pytest.mark.slow
        ),
        pytest.param("engine=deepspeed sharding=2 train.precision=bf16", marks=pytest.mark.slow),
        pytest.param("engine=deepspeed sharding=2 sharding_stage=3 train.precision=bf16", marks=pytest.mark.slow),
    ],
)
def test_on_the_same_layout_the_continuation_is_bit_exact_with_dropout(layout, tmp_path):
    settings = f"{layout} model.config.attention_dropout=0.3 lr_schedule=cosine train.steps=5 checkpoint.every=2"
    run(small(tmp_path / "whole", settings))
    assert saved(tmp_path / "whole") == ["step_2", "step_4", "step_5"]
    run(small(tmp_path / "rest", f"{settings} checkpoint.resume={tmp_path}/whole/checkpoints/step_2"))
    assert logged(tmp_path / "rest") == logged(tmp_path / "whole")[2:]
    assert manifest(last(tmp_path / "rest"))["counters"] == manifest(last(tmp_path / "whole"))["counters"]
    assert_equal(tensors_of(last(tmp_path / "rest")), tensors_of(last(tmp_path / "whole")))


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("four_steps")
    run(small(run_dir, "train.steps=4 checkpoint.minutes=1e-9 checkpoint.keep=3 dp=2"))
    return run_dir


@pytest.fixture
def used(four_steps, tmp_path):
    return Path(shutil.copytree(four_steps, tmp_path / "used"))


def test_ranks_agree_on_saves_by_the_clock(four_steps):
    assert saved(four_steps) == ["step_2", "step_3", "step_4"]


def test_replicas_share_the_writing(four_steps):
    first, second = (file["bytes"] for file in manifest(last(four_steps))["files"].values())
    assert first == pytest.approx(second, rel=0.05)


def test_a_finished_run_is_left_alone_and_its_own_checkpoint_wins_over_a_path(used):
    before = contents(used / "checkpoints")
    assert run(small(used, f"train.steps=4 checkpoint.resume={used}/checkpoints/step_2")) == {}
    assert contents(used / "checkpoints") == before


def test_damaged_checkpoints_are_named_skipped_and_kept(used, four_steps, caplog, capfd):
    truncate(used / "checkpoints" / "step_4" / "rank_0.safetensors")
    flip(used / "checkpoints" / "step_3" / "rank_1.safetensors")
    run(small(used, "train.steps=5 checkpoint.every=2 checkpoint.keep=1 dp=2"))
    said = caplog.text + capfd.readouterr().err
    assert "step_4/rank_0.safetensors" in said
    assert "step_3/rank_1.safetensors" in said
    assert saved(used) == ["step_3.damaged", "step_4.damaged", "step_5"]
    assert logged(used)[:4] == logged(four_steps)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.config.num_hidden_layers=3", "num_hidden_layers was 2 and is 3"),
        ("model.config.rms_norm_eps=0.1", "rms_norm_eps was 1e-06 and is 0.1"),
        ("optim=sgd", "holds exp_avg, exp_avg_sq, and this sgd keeps no state"),
        ("data.seq_len=8", "data.seq_len was 16 and is 8"),
        ("train.seed=1", "train.seed was 0 and is 1"),
        ("train.steps=3", "less than the 4 steps"),
        ("checkpoint.resume=null", "already holds checkpoints/step_4"),
    ],
)
def test_a_run_that_cannot_continue_is_refused_before_launch(four_steps, change, message):
    with pytest.raises(RequestError, match=message):
        check(small(four_steps, change))


def test_other_refusals(used, tmp_path):
    with pytest.raises(RequestError, match=r"checkpoint\.resume: .*no such folder"):
        check(small(tmp_path, f"checkpoint.resume={tmp_path}/typo"))
    with pytest.raises(RequestError, match=r"layers\.2\.self_attn\.q_proj\.weight is not in the checkpoint"):
        check(
            small(tmp_path, f"checkpoint.resume={used} checkpoint.weights_only=true model.config.num_hidden_layers=3")
        )
    (used / "checkpoints" / "step_4").rename(used / "checkpoints" / "step_40")
    with pytest.raises(RequestError, match="rename it to step_4"):
        check(small(used))
    for path in folders.published(used / "checkpoints"):
        (path / "rank_1.safetensors").unlink()
    with pytest.raises(RequestError, match=r"step_2/rank_1\.safetensors: the file is missing"):
        check(small(used))


@pytest.mark.slow
def test_ranks_refuse_a_folder_that_another_run_writes(used):
    before = contents(used)
    with folders.lock(used), pytest.raises(RequestError, match="another run is writing"):
        run(small(used))
    assert contents(used) == before


def test_ranks_that_refuse_leave_no_lock_file(used):
    (used / folders.LOCK).unlink()
    before = contents(used)
    with pytest.raises(RequestError, match="less than the 4 steps"):
        run(small(used, "train.steps=3"))
    assert contents(used) == before
    assert not (used / folders.LOCK).exists()


def test_new_data_starts_from_its_first_sample_once(used):
    changed = "data.seq_len=8 checkpoint.restart_data=true"
    assert sorted(run(small(used, f"{changed} train.steps=5"))) == [(4, place) for place in range(4)]
    assert sorted(run(small(used, f"{changed} train.steps=6"))) == [(5, place) for place in range(4, 8)]


def test_weights_only_is_a_new_run_from_those_weights(four_steps, tmp_path):
    start = f"checkpoint.resume={four_steps} checkpoint.weights_only=true"
    run(small(tmp_path, f"{start} train.steps=1 optim=sgd optim.lr=0 data.seq_len=8"))
    counters = manifest(last(tmp_path))["counters"]
    assert counters.pop("tokens") > 0 and counters == {"step": 1, "samples": 4, "optimizer_step": 1}
    assert_equal(weights_of(last(tmp_path)), weights_of(last(four_steps)))


def test_a_run_continues_bit_exactly_through_reshard_and_a_round_trip_by_dcp(four_steps, tmp_path):
    assert launch("reshard", four_steps / "checkpoints" / "step_2", tmp_path / "a", "parallel.mp=4") == 0
    assert launch("export", tmp_path / "a", tmp_path / "dcp", "--format=dcp") == 0
    assert launch("import", tmp_path / "dcp", tmp_path / "b") == 0
    run(small(tmp_path / "run", f"train.steps=4 dp=2 checkpoint.resume={tmp_path}/b"))
    assert_equal(tensors_of(last(tmp_path / "run")), tensors_of(last(four_steps)))


def test_what_an_import_leaves_anew_is_initialised_as_in_a_new_run(four_steps, tmp_path):
    (tmp_path / "rules.yaml").write_text("rules:\n- initialise: lm_head.*\n")
    assert launch("export", four_steps, tmp_path / "hf") == 0
    assert launch("import", tmp_path / "hf", tmp_path / "imported", "--map", tmp_path / "rules.yaml") == 0
    run(small(tmp_path / "new", "train.steps=1 optim.lr=0"))
    run(small(tmp_path / "run", f"train.steps=1 optim.lr=0 mp=2 checkpoint.resume={tmp_path}/imported"))
    head = {"lm_head.weight": weights_of(last(tmp_path / "new"))["lm_head.weight"]}
    assert_equal(weights_of(last(tmp_path / "run")), weights_of(last(four_steps)) | head)


FORMAT_1 = (
    "model.config.vocab_size=16 model.config.hidden_size=8 model.config.intermediate_size=6 "
    "model.config.num_hidden_layers=1 model.config.num_attention_heads=2 model.config.num_key_value_heads=1 "
    "model.config.tie_word_embeddings=true data=tokens data.seq_len=8 train.steps=4"
)


def test_a_checkpoint_of_format_1_opens_exports_and_continues(tmp_path):
    """Saved at mp=2 after step 2, beside the losses of the run that went on. Never write it again."""
    folder = DATA / "format_1"
    assert launch("inspect", folder / "step_2") == 0
    assert launch("export", folder / "step_2", tmp_path / "hf") == 0
    assert_equal(load_file(tmp_path / "hf" / "model.safetensors"), weights_of(folder / "step_2"))
    run(small(tmp_path, f"{FORMAT_1} data.path={folder}/tokens.jsonl checkpoint.resume={folder}/step_2"))
    assert logged(tmp_path) == pytest.approx(json.loads((folder / "losses.json").read_text())[2:], rel=1e-5)


class KillAfter(Callback):
    """Counts from the first save and in steps, so that the kill falls among saves on a machine of any speed."""

    def __init__(self, rank, steps):
        self.rank, self.steps = rank, steps

    def on_step(self, trainer, metrics):
        if trainer.groups.rank == self.rank:
            self.rank = None
            threading.Timer(self.steps * metrics["step_seconds"], os.kill, (os.getpid(), signal.SIGKILL)).start()


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=[pytest.mark.slow, pytest.mark.timeout(1500)])])
def test_sigkill_at_random_moments_loses_no_published_checkpoint(kills, tmp_path):
    config = small(tmp_path / "killed", "train.steps=1000000 checkpoint.every=1 checkpoint.keep=1 dp=2")
    run(config, StopAt(1))
    chance, seen, done = random.Random(0), [1], threading.Event()

    def watch():
        while not done.is_set():
            seen.extend(map(folders.step_of, folders.published(tmp_path / "killed" / "checkpoints")))
            time.sleep(0.005)

    for _ in range(kills):
        done.clear()
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            with pytest.raises(RunError, match="SIGKILL"):
                run(config, KillAfter(chance.randrange(2), chance.uniform(0, 2)))
        finally:
            done.set()
            watcher.join()
        assert newest_checkpoint(tmp_path / "killed").step >= max(seen)
        assert all(launch("inspect", path) == 0 for path in folders.published(tmp_path / "killed" / "checkpoints"))

    end = newest_checkpoint(tmp_path / "killed").step + 1
    run(config, StopAt(end))
    unbroken = small(tmp_path / "unbroken", f"train.steps={end} dp=2")
    run(unbroken)
    assert saved(tmp_path / "killed") == [f"step_{end}"]
    assert logged(tmp_path / "killed") == logged(tmp_path / "unbroken")
    assert_equal(tensors_of(last(tmp_path / "killed")), tensors_of(last(tmp_path / "unbroken")))
