import json
import signal
import time
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import transformers

from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from launcher.cluster import run_ranks
from launcher.errors import RequestError
from launcher.topology import resolve_topology
from launcher.training.callback import Callback
from launcher.training.loop import train
from launcher.training.preflight import preflight
from tests.jobs.runs import metrics as logged
from tests.jobs.runs import overrides
from tests.parity.harness import (
    SEQ_LEN,
    assemble,
    assert_close,
    model_folder,
    parity_config,
    pieces,
    reference,
    scratch,
    slow,
)
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows

# 11 rows fill no batch, and leave some ranks with nothing in the last one.
ROWS = [row for row in reversed(uneven_rows(40, SEQ_LEN, VOCAB)) if max(row["labels"][1:]) >= 0][:11]


@cache
def validation_file():
    path = scratch() / "validation.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


@torch.no_grad()
def plain_loss(path, weights, rows=ROWS):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()
    if hasattr(model.config, "router_aux_loss_coef"):
        model.set_experts_implementation("eager")
    model.load_state_dict(weights, strict=False)
    total = tokens = 0
    for row in rows:
        logits, targets = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        tokens += int((targets != -100).sum())
    return total / tokens, tokens


class Watch(Callback):
    def __init__(self):
        self.steps = []

    def on_step(self, trainer, metrics):
        self.steps.append((metrics, pieces(trainer.state(), "weight")))


def watched(placement, config):
    train(config, placement, [watch := Watch()])
    return watch.steps


def run(tmp_path, model, layout, validate=True, **options):
    """Each step's metrics and weights."""
    extra = f"data.validation_path={validation_file()}" * validate
    config = parity_config(model_folder(model), f"eval.every=1 {layout} {extra} checkpoint.enabled=false", **options)
    config.run.dir = str(tmp_path)
    topology = resolve_topology(config.parallel)
    preflight(config, topology)
    ranks = run_ranks(watched, config, ranks=topology.world, timeout=240)
    assert all([m.get("val_loss") for m, _ in rank] == [m.get("val_loss") for m, _ in ranks[0]] for rank in ranks)
    return [(step[0][0], assemble([weights for _, weights in step])) for step in zip(*ranks, strict=True)]


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("llama", "pp=2 sharding=2 sharding_stage=3 schedule=zero_bubble", 4),
        ("llama", "engine=deepspeed sharding=2 sharding_stage=3", 4),
        slow("llama", "dp=1", 4),
        slow("llama", "dp=3", 6),
        *(slow("llama", f"pp=2 schedule={name}", 4) for name in ("gpipe", "1f1b", "interleaved", "dualpipe")),
        slow("llama_7_layers", "pp=3 schedule=interleaved train.micro_batch=2", 6),
        slow("llama_7_layers", "pp=3 schedule=zero_bubble train.recompute=true", 4),
        slow("qwen3", "pp=2 mp=2 sequence_parallel=true", 4),
        *(slow("gpt2", f"sharding=2 sharding_stage={stage} offload=true", 4) for stage in (1, 2)),
        slow("mistral", "cp=2 sep=2", 4),
        slow("mixtral", "ep=2 pp=2", 4),
        slow("llama", "engine=deepspeed sharding=2 mp=2 sharding_stage=1", 4),
        slow("llama", "engine=deepspeed sharding=2 sharding_stage=2", 4),
        slow("llama", "pp=2 train.compile=true train.compile_backend=aot_eager", 4),
    ],
)
def test_the_loss_and_the_training_match_one_process(tmp_path, model, layout, batch):
    path = model_folder(model)
    steps = run(tmp_path, model, layout, batch=batch)
    assert steps[0][0]["initial_val_loss"] == pytest.approx(plain_loss(path, {})[0], rel=1e-5)
    for (metrics, weights), expected in zip(steps, reference(path, batch, 2), strict=True):
        loss, tokens = plain_loss(path, expected.weights)
        assert (metrics["val_loss"], metrics["val_tokens"]) == (pytest.approx(loss, rel=1e-5), tokens)
        assert_close(weights, expected.weights, "the value")


@pytest.mark.parametrize("layout", ["", slow("sharding=2 pp=2"), slow("engine=deepspeed dp=2 train.precision=bf16")])
def test_dropout_is_off_for_it_and_training_is_the_same_to_the_bit(tmp_path, layout):
    layout += " model.config.resid_pdrop=0.3 eval.every=2 eval.samples=5"
    with_it, without = (run(tmp_path, "gpt2", layout, validate, steps=3) for validate in (True, False))
    assert ["val_loss" in metrics for metrics, _ in with_it] == [False, True, True]
    metrics, weights = with_it[-1]
    assert all(torch.equal(weights[name], values) for name, values in without[-1][1].items())
    loss, tokens = plain_loss(model_folder("gpt2"), weights, ROWS[:5])
    tolerance = 1e-2 if "bf16" in layout else 1e-5
    assert (metrics["val_loss"], metrics["val_tokens"]) == (pytest.approx(loss, rel=tolerance), tokens)


@pytest.mark.slow
def test_packing_changes_nothing(tmp_path):
    metrics, weights = run(tmp_path, "llama", "data.pack=true sep=2")[-1]
    loss, tokens = plain_loss(model_folder("llama"), weights)
    assert (metrics["val_loss"], metrics["val_tokens"]) == (pytest.approx(loss, rel=1e-5), tokens)


class Meddle(Callback):
    """In step 2, signals the rank; or makes each batch of the validation take a second."""

    def __init__(self, how):
        self._how = how

    def on_step(self, trainer, metrics):
        if trainer.step == 1 and self._how == "slow":
            trainer.job.task.register_forward_hook(lambda task, *_: None if task.training else time.sleep(1))

    def around_step(self, trainer):
        if trainer.step == 1 and self._how == "signal":
            signal.raise_signal(signal.SIGTERM)
        return nullcontext()


def launch_with(how, run, *more):
    meddle = [f"callbacks.meddle._target_={__name__}.Meddle", f"callbacks.meddle.how={how}"]
    return main(overrides(3, f"data.validation_path={validation_file()}", *meddle, f"run.dir={run}", *more))


def test_it_gives_way_to_a_stop(tmp_path):
    assert launch_with("signal", tmp_path, "eval.every=1") == 143
    assert ["val_loss" in line for line in logged(tmp_path)] == [True, False]
    assert open_checkpoint(tmp_path).step == 2


@pytest.mark.slow
def test_a_long_one_is_not_taken_for_a_hang(tmp_path):
    assert launch_with("slow", tmp_path, "cluster.timeout=5", "cluster.max_restarts=0") == 0
    assert logged(tmp_path)[-1]["val_seconds"] > 2 * 5


def test_a_missing_set_is_refused_before_launch(tmp_path):
    with pytest.raises(RequestError, match=r"data\.validation_path"):
        run(tmp_path, "llama", f"data.validation_path={tmp_path}/none.jsonl", validate=False)
