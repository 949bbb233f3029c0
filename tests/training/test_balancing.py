"""The routers' z-loss and bias balancing, against a plain loop."""

import json
import logging
from collections import defaultdict
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file

from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from launcher.config import compose
from launcher.config.schema.model import ModelConfig
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from launcher.verification import verify
from scripts.tiny_models import published_model, tiny_values
from tests.parity.harness import (
    CLIP,
    LR,
    MOMENTUM,
    SEQ_LEN,
    assemble,
    assert_close,
    on_ranks,
    on_same_ranks,
    parity_config,
    pieces,
    refusal,
    rows_file,
    scratch,
    slow,
)
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows

# The rate is high enough for one step's move to change the next step's choices.
BATCH, STEPS, RATE, Z_WEIGHT = 4, 3, 0.05, 0.1
ASKED = f"train.router_bias_rate={RATE} train.router_z_weight={Z_WEIGHT}"
BIAS = "e_score_correction_bias"
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}


@cache
def folder_of(family):
    values = {"router_aux_loss_coef": 0.0} if family == "minimax_m2" else GROUPED
    model = published_model(family, **values)
    for name, buffer in model.named_buffers():
        if name.endswith(BIAS):
            buffer.normal_(std=0.05)
    model.save_pretrained(scratch() / f"balanced_{family}")
    return scratch() / f"balanced_{family}"


@cache
def plain_steps(family):
    """Each row runs alone and unpadded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(family), attn_implementation="eager").train()
    model.set_experts_implementation("eager")
    biases = {name: buffer for name, buffer in model.named_buffers() if name.endswith(BIAS)}
    routed = {}
    for name in biases:
        gate = model.get_submodule(name.partition(".mlp.")[0] + ".mlp.gate")
        gate.register_forward_hook(lambda _, args, output, name=name: routed.update({name: output}))
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
    rows, steps = uneven_rows(BATCH * STEPS, SEQ_LEN, VOCAB), []
    for first in range(0, len(rows), BATCH):
        batch, counts, loss, z_loss = rows[first : first + BATCH], defaultdict(int), 0, 0
        predicted = sum(label != -100 for row in batch for label in row["labels"][1:])
        for row in batch:
            logits, targets = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
            loss = loss + torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / predicted
            for name, (scores, _, chosen) in routed.items():
                z_loss = z_loss + (scores.exp().sum(dim=1).log() ** 2).mean() / len(routed) / BATCH
                counts[name] += chosen.flatten().bincount(minlength=scores.shape[1])
        (loss + Z_WEIGHT * z_loss).backward()
        grads = {name: weight.grad.clone() for name, weight in model.named_parameters()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        for name, bias in biases.items():
            bias[counts[name] < counts[name].double().mean()] += RATE
            bias[counts[name] > counts[name].double().mean()] -= RATE
        moved = {name: bias.clone() for name, bias in biases.items()}
        steps.append(({"loss": loss.item(), "router_z_loss": z_loss.item()}, grads, moved))
    return steps


def record(trainer):
    steps = []
    for _ in range(trainer.config.train.steps):
        grads = []
        metrics = trainer.train_step(lambda held, into=grads: into.extend(pieces(held, "grad")))
        steps.append((metrics, grads, pieces(trainer.state(), "buffer")))
    return steps


def config_for(family, layout):
    return parity_config(folder_of(family), f"{ASKED} {layout}", BATCH, STEPS)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("deepseek_v3", ["ep=2", "pp=2 train.recompute=true", "mp=2 sequence_parallel=true"]),
        ("glm4_moe", ["sep=2 train.micro_batch=2", "cp=2"]),
        slow("deepseek_v3", ["sep=2", "cp=2", "mp=2", "pp=2 schedule=zero_bubble", "sharding=2 sharding_stage=3"]),
        slow("glm4_moe", ["engine=deepspeed sharding=2 sharding_stage=3", "engine=deepspeed dp=2"]),
        slow("glm4_moe", ["ep=2 train.compile=true train.compile_backend=aot_eager train.recompute=selective"]),
        slow("glm4_moe", ["ep=2 cp=2 pp=2 mp=2 sequence_parallel=true"]),
        slow("minimax_m2", ["ep=2", "pp=2"]),
    ],
)
def test_matches_a_plain_loop(family, layouts):
    results = on_same_ranks([config_for(family, layout) for layout in layouts], record)
    for layout, ranks in zip(layouts, results, strict=True):
        for index, (expected, grads, biases) in enumerate(plain_steps(family)):
            metrics, seen_grads, seen_biases = zip(*(steps[index] for steps in ranks), strict=True)
            assert_close(assemble(seen_grads), grads, f"{layout}, step {index + 1}: the gradient")
            assert_close(assemble(seen_biases), biases, f"{layout}, step {index + 1}: the value", 1e-6)
            for seen in metrics:
                assert {name: seen[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def _bias_moves(trainer):
    """For a step that overflows and for one that does not: the sizes of the moves, in rates."""
    moves = []
    for scale in (2.0**60, 16.0):
        trainer.restore({"loss_scale": scale})
        before = [held.tensor.clone() for held in trainer.state() if held.slot == "buffer"]
        trainer.train_step()
        after = [held.tensor for held in trainer.state() if held.slot == "buffer"]
        moves.append({round(size, 3) for size in ((torch.cat(after) - torch.cat(before)).abs() / RATE).tolist()})
    return moves


@pytest.mark.slow
def test_in_16_bits_a_move_is_exact_and_a_skipped_step_makes_none():
    ((skipped, taken),) = on_ranks(config_for("deepseek_v3", "train.precision=fp16"), _bias_moves)
    assert skipped == {0} and taken - {0} == {1}
    for moves in on_ranks(config_for("minimax_m2", "train.precision=bf16 engine=deepspeed dp=2"), _bias_moves):
        assert moves[1] - {0} == {1}


@pytest.mark.slow
def test_the_biases_resume_on_another_layout_and_are_exported(tmp_path):
    words = (
        f"model=hf model.path={folder_of('deepseek_v3')} data=tokens data.path={rows_file(BATCH * STEPS)} {ASKED} "
        f"data.seq_len={SEQ_LEN} data.shuffle=false train.global_batch={BATCH} train.clip_norm={CLIP} optim=sgd "
        f"optim.lr={LR} optim.momentum={MOMENTUM} cluster.device=cpu run.dir={tmp_path / 'run'}"
    ).split()
    assert main([*words, "train.steps=1", "parallel.pp=2"]) == 0
    assert main([*words, f"train.steps={STEPS}", "parallel.ep=2"]) == 0
    expected, saved = plain_steps("deepseek_v3")[-1][2], open_checkpoint(tmp_path / "run").weights
    assert_close({name: torch.tensor(saved[name].read().view("float32")) for name in expected}, expected, "saved")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model")]) == 0
    exported = load_file(tmp_path / "model/model.safetensors")
    assert_close({name: exported[name] for name in expected}, expected, "exported")


def _count_only_this_ranks_tokens(trainer):
    take, update, own = trainer._router_loss.take, trainer._balancing.update, {}
    trainer._router_loss.take = lambda: own.update(take()) or own
    trainer._balancing.update = lambda job, _: update(job, own["expert_load"])


def _move_the_wrong_way(trainer):
    trainer._balancing._rate *= -1


def _double_the_z_loss(trainer):
    trainer._router_loss._z_weight *= 2


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (None, None),
        slow(_count_only_this_ranks_tokens, "replica's buffer"),
        slow(_move_the_wrong_way, "balancing"),
        slow(_double_the_z_loss, "gradient"),
    ],
)
def test_verify_judges_both(fault, kind):
    verdict = verify(config_for("deepseek_v3", "ep=2 train.seed=0"), steps=2, tamper=fault)
    if fault is None:
        assert verdict.ok, verdict.failures[:3]
        judged = {(one.step, one.name if one.kind == "metric" else one.kind) for one in verdict.findings}
        assert judged >= {(step, what) for step in (1, 2) for what in ("balancing", "router_z_loss", "expert_load_max")}
    else:
        assert kind in {finding.kind for finding in verdict.failures}
        assert ".mlp" in verdict.departure[0]


@pytest.mark.parametrize(
    ("family", "bias"),
    [
        ("minimax_m2", f"mlp.{BIAS}"),
        slow("lfm2_moe", "feed_forward.expert_bias"),
        slow("nemotron_h", f"mixer.gate.{BIAS}"),
        slow("dots1", f"mlp.gate.{BIAS}"),
    ],
)
def test_the_bias_is_found_under_any_name(family, bias):
    blueprint = Blueprint(ModelConfig(type=family, config=tiny_values(family)))
    assert blueprint.parts.routers and list(blueprint.router_biases) == list(blueprint.parts.routers)
    assert all(name.endswith(bias) for name in blueprint.router_biases.values())


def test_a_buffer_of_the_same_shape_that_steers_nothing_is_no_bias():
    blueprint = Blueprint(compose(["model=tiny_moe"]).model)
    for name in blueprint.parts.routers:
        router = blueprint.model.get_submodule(name)
        router.register_buffer("usage", torch.zeros(len(router.weight)))
    assert blueprint.router_biases == {}


def check(config):
    preflight(config, resolve_topology(config.parallel))


def test_refusals():
    said = refusal("llama", ASKED)
    assert "train.router_bias_rate: the model has no router" in said and "train.router_z_weight: the model" in said
    assert "routers of mixtral have no buffer" in refusal("mixtral", ASKED)
    with pytest.raises(RequestError, match="LoRA adapter does not hold"):
        check(config_for("glm4_moe", "model.lora.r=2"))


@pytest.mark.parametrize(
    ("more", "warns"),
    [("model.pretrained=false", True), ("", False), ("model.pretrained=false train.router_bias_rate=1e-3", False)],
)
def test_a_run_from_scratch_with_no_balancing_says_so(more, warns, caplog):
    logger = logging.getLogger("launcher.training.preflight")
    logger.addHandler(caplog.handler)
    try:
        check(parity_config(folder_of("glm4_moe"), more))
    finally:
        logger.removeHandler(caplog.handler)
    assert ("no load balancing" in caplog.text and "train.router_bias_rate=0.001" in caplog.text) == warns


@pytest.mark.slow
def test_it_can_be_planned(capsys):
    words = f"model=hf model.path={folder_of('deepseek_v3')} {ASKED} data.seq_len=16 parallel.ep=2 parallel.pp=2"
    assert main(["plan", "--json", *words.split(), "train.epochs=2"]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]
