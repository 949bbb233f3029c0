"""Each objective on real ranks, against the plain loop."""

import json
import math
from functools import cache

import pytest
import torch
import transformers

from tests.objectives import plain
from tests.parity.harness import (
    SEQ_LEN,
    STEPS,
    assert_same_steps,
    model_folder,
    on_same_ranks,
    parity_config,
    record_steps,
    scratch,
    slow,
)
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows

BATCH = 4


@cache
def pairs_file():
    path = scratch() / "pairs.jsonl"
    path.write_text("".join(json.dumps(pair) + "\n" for pair in plain.pairs(BATCH * STEPS)))
    return path


@cache
def classifier_folder(model):
    torch.manual_seed(0)
    folder = scratch() / f"{model}_classifier"
    auto = transformers.AutoModelForSequenceClassification
    auto.from_pretrained(model_folder(model), num_labels=1, pad_token_id=0).save_pretrained(folder)
    return folder


def request(objective, model, layout):
    """Routers have no balance loss here, which the tests of experts judge."""
    layout += " train.router_aux_weight=0"
    if objective == "distill":
        settings = (
            f"objective=distill objective.teacher={model_folder('gpt2')} objective.temperature={plain.TEMPERATURE}"
        )
        return parity_config(model_folder(model), f"{settings} {layout}", BATCH)
    if objective == "reward":
        return parity_config(classifier_folder(model), f"objective=reward data.path={pairs_file()} {layout}", BATCH)
    settings = f"objective=dpo objective.beta={plain.BETA} objective.variant={objective} data.path={pairs_file()}"
    return parity_config(model_folder(model), f"{settings} {layout}", BATCH)


@cache
def expected(objective, model):
    rows = uneven_rows(BATCH * STEPS, SEQ_LEN, VOCAB) if objective == "distill" else plain.pairs(BATCH * STEPS)
    batches = [rows[step * BATCH : (step + 1) * BATCH] for step in range(STEPS)]
    if objective == "reward":
        classifier = plain.load(classifier_folder(model), transformers.AutoModelForSequenceClassification)
        return plain.train(classifier, plain.reward, batches)
    path = model_folder(model)
    loss = plain.distill(model_folder("gpt2")) if objective == "distill" else plain.dpo(path, objective)
    return plain.train(plain.load(path), loss, batches)


def _in_chunks(trainer):
    trainer.job.task.chunk_logits = 4 * trainer.job.task.local_vocab


def check(cases):
    results = on_same_ranks([request(*case) for case in cases], record_steps, _in_chunks)
    for (objective, model, _), ranks in zip(cases, results, strict=True):
        for steps in ranks:
            for metrics, _, _ in steps:
                metrics.pop("router_loss", None)
        assert_same_steps(ranks, expected(objective, model))
    return results


def test_each_objective_matches_the_plain_loop_on_two_ranks():
    first, *_ = check(
        [
            ("sigmoid", "llama", "cp=2"),
            ("ipo", "llama", "mp=2"),
            ("hinge", "llama", "pp=2"),
            ("reward", "llama", "sep=2"),
            ("distill", "llama", "mp=2"),
            ("distill", "llama", "pp=2"),
            ("distill", "llama", "sharding=2 sharding_stage=3"),
        ]
    )
    start, later = (metrics for metrics, _, _ in first[0])
    assert start["loss"] == pytest.approx(math.log(2), abs=1e-6) and abs(start["margin"]) < 1e-5
    assert later["margin"] == pytest.approx(later["chosen_reward"] - later["rejected_reward"], abs=1e-6)


AXES = ["dp=2", "sharding=2", "sharding=2 sharding_stage=3", "mp=2", "mp=2 sequence_parallel=true", "sep=2", "cp=2"]
AXES += ["pp=2 train.recompute=true", "pp=2 schedule=zero_bubble", "dp=2 train.micro_batch=2 train.recompute=selective"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("objective", ["sigmoid", "reward", "distill"])
def test_on_each_axis(objective):
    check([*((objective, "llama", layout) for layout in AXES), (objective, "qwen2_moe", "ep=2")])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("objective", [slow("sigmoid"), slow("reward"), slow("distill")])
def test_on_one_layout_with_all_axes(objective):
    check([(objective, "qwen2_moe", "pp=2 sharding=2 sharding_stage=3 cp=2 sep=2 mp=2 ep=2 sequence_parallel=true")])


@pytest.mark.slow
def test_under_deepspeed():
    check([(objective, "llama", "engine=deepspeed sharding=2 sharding_stage=3") for objective in ("sigmoid", "reward")])
