import json
import math
from functools import partial

import pytest
import torch
import transformers

from launcher import plugin
from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.config import compose
from launcher.errors import RequestError, RunError
from launcher.optim.optimizer import LossScale
from launcher.optim.schedule import learning_rate
from launcher.plugins.tensor.apply import make_copies_equal
from launcher.shards import Shard
from launcher.topology import resolve_degrees
from launcher.training import replicas
from launcher.training.gradients import owned_square_sum
from launcher.training.loop import train
from launcher.training.rank_model import _move_buffers
from launcher.training.trainer import Trainer, group_kinds
from tests.parity.harness import (
    STEPS,
    assemble,
    assert_parity,
    assert_same_steps,
    expand,
    model_folder,
    on_ranks,
    on_test_device,
    parity_config,
    prepare_rank,
    record_steps,
    reference,
    slow,
)

# bf16 keeps 8 bits and fp16 keeps 11. These are a few roundings' worth, against the fp32 loop.
HALF_TOLERANCE = {"bf16": 16 * 2**-8, "fp16": 16 * 2**-11}
V_SCHEDULES = ("zero_bubble", "dualpipe")


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("llama", "dp=3", 6),
        ("llama", "dp=2 cluster.backend=auto", 4),
        ("qwen3", "dp=2 mp=2 sequence_parallel=true cluster.backend=auto", 4),
        ("gpt2", "dp=1 train.micro_batch=2 train.recompute=true offload=true", 4),
        *(slow(model, "dp=3", 6) for model in ("qwen2", "qwen3", "gpt2")),
    ],
)
def test_replicas_match_one_process(model, layout, batch):
    """Ranks and microbatches get one label, none, or all: a mean of means would be far off."""
    assert_parity(model, layout, batch)


def _in_small_buckets(placement, config):
    replicas.BUCKET_ELEMENTS = 3000
    prepare_rank(placement)
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel))) as groups:
        trainer = Trainer(config, groups)
        trainer.fill_weights()
        stages, sent, start = trainer.engine._sync._stages[:-1], [], replicas.start_all_reduce
        replicas.start_all_reduce = lambda *args: sent.append(torch._C._current_graph_task_id()) or start(*args)
        return record_steps(trainer), min(map(len, stages)), sum(task != -1 for task in sent)


@pytest.mark.parametrize("layout", ["dp=2", "dp=2 pp=2 schedule=interleaved", slow("dp=2 sep=2 train.recompute=true")])
def test_several_buckets_of_a_stage_are_sent_during_the_backward_pass_and_none_too_early(layout):
    path = model_folder("llama")
    config = on_test_device(parity_config(path, layout, batch=8))
    ranks = run_ranks(_in_small_buckets, config, ranks=resolve_degrees(config.parallel).world, timeout=120)
    assert_same_steps([steps for steps, _, _ in ranks], reference(path, 8, STEPS))
    assert all(buckets >= 3 and overlapped >= 3 * STEPS for _, buckets, overlapped in ranks)


def _round_the_last_norm_differently(trainer):
    """As GPUs may, only far more."""
    trainer.job.gradient_hooks.append(partial(make_copies_equal, trainer.job))
    prepare = trainer._prepare_update

    def with_noise(*args):
        for shard, grad in zip(trainer.engine.trained, args[-1], strict=True):
            if shard.name in ("model.norm.weight", "transformer.ln_f.weight"):
                grad += trainer.groups.at["mp"]
        return prepare(*args)

    trainer._prepare_update = with_noise


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gpt2", "mp=2 pp=2"),
        slow("qwen3", "mp=2 sharding=2 sharding_stage=3"),
        slow("qwen2_moe", "mp=2 ep=2"),
        slow("qwen2_moe", "mp=2 sequence_parallel=true"),
        slow("llama_2_heads", "mp=2"),
    ],
)
def test_copies_on_mp_ranks_stay_equal_though_their_gradients_differ(model, layout):
    assert_parity(model, layout, prepare=_round_the_last_norm_differently)


def test_a_buffer_that_modules_share_moves_as_one():
    model, table = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity()), torch.ones(2)
    for module in model:
        module.register_buffer("table", table)
    _move_buffers(model, torch.device("meta"))
    assert model[0].table.is_meta and model[0].table is model[1].table


def _in_small_chunks(trainer):
    trainer.job.task.chunk_logits = 500
    head = trainer.job.model.lm_head
    head.register_forward_hook(
        lambda module, args, logits: None if logits.numel() <= 600 else pytest.fail("whole logits")
    )


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gemma2", "mp=2 sharding=2 sharding_stage=3"),
        ("granite", "pp=2 dp=2"),
        slow("llama", "pp=2 schedule=dualpipe sharding=2 sharding_stage=2"),
        slow("gpt2", "mp=2 sequence_parallel=true cp=2"),
    ],
)
def test_the_loss_in_chunks_keeps_the_models_softcap_and_scaling(model, layout):
    assert_parity(model, layout, batch=8, prepare=_in_small_chunks)


@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        ("bf16", "mp=2 dp=2 train.recompute=true"),
        ("bf16", "pp=2 schedule=zero_bubble sharding=2 sharding_stage=3"),
        *(
            slow("bf16", f"pp=2 schedule={name} sharding=2 sharding_stage={stage}")
            for name in V_SCHEDULES
            for stage in (1, 2)
        ),
        slow("fp16", "pp=2 schedule=dualpipe sharding=2 sharding_stage=3"),
        ("fp16", "cp=2 sharding_stage=3"),
        slow("bf16", "pp=2 sharding=2 sharding_stage=3 mp=2 sequence_parallel=true"),
        slow("bf16", "sep=2 sharding=2 sharding_stage=2"),
        slow("fp16", "mp=2 pp=2"),
        *(slow("bf16", f"engine=deepspeed sharding=2 sharding_stage={stage} mp=2") for stage in (1, 2, 3)),
    ],
)
def test_half_precision_follows_the_fp32_loop(precision, layout):
    tolerance = HALF_TOLERANCE[precision]
    assert_parity(
        "llama", f"{layout} train.precision={precision}", batch=8, steps=1, tolerance=tolerance, prepare=_scale_by_256
    )


def _head_gradient_dtypes(trainer):
    """The dtype of the gradient that the head already has, each time that a chunk is about to add to it."""
    trainer.job.task.chunk_logits, seen = 500, []
    trainer.job.model.lm_head.register_forward_pre_hook(
        lambda head, _: seen.append(getattr(head.weight.grad, "dtype", None))
    )
    trainer.train_step()
    return seen


def test_chunks_of_the_heads_gradient_are_never_added_up_in_bf16():
    config = parity_config(model_folder("qwen2"), "sharding=2 train.precision=bf16")
    # Only labelled tokens make chunks, and the first rank's rows have more of those.
    assert on_ranks(config, _head_gradient_dtypes) == [[None] * 6, [None] * 3]


def _scale_by_256(trainer):
    trainer.restore({"loss_scale": 256.0})


def _overflow_on_the_last_rank_once(trainer):
    _scale_by_256(trainer)
    if trainer.groups.rank == trainer.groups.topology.world - 1:
        norm = trainer.job.model.model.layers[-1].input_layernorm
        norm.register_forward_hook(lambda module, args, output: output * (math.inf if trainer.step == 1 else 1))


@pytest.mark.slow
def test_deepspeed_replicas_that_saw_no_overflow_stop_too():
    config = parity_config(model_folder("qwen2"), "engine=deepspeed dp=2 sharding=2 sharding_stage=3")
    with pytest.raises(RunError, match="step 2: the loss is"):
        on_ranks(config, record_steps, _overflow_on_the_last_rank_once)


def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all():
    config = parity_config(model_folder("qwen2"), "pp=2 train.precision=fp16", steps=3)
    ranks = on_ranks(config, record_steps, _overflow_on_the_last_rank_once)
    assert {tuple(metrics["loss_scale"] for metrics, _, _ in steps) for steps in ranks} == {(256, 256, 128)}
    first, second, third = (assemble([steps[index][2] for steps in ranks]) for index in range(3))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not any(torch.equal(second[name], third[name]) for name in first if "k_proj.bias" not in name)


def test_the_loss_scale_grows_back():
    scale = LossScale(8.0)
    for overflowed in [True] + [False] * LossScale.PATIENCE:
        assert scale.value == (8 if overflowed else 4)
        scale.update(overflowed)
    assert scale.value == 8


def _run(tmp_path, overrides, ranks=1):
    config = compose(expand(f"run.dir={tmp_path} cluster.device=cpu checkpoint.enabled=false {overrides}"))
    run_ranks(_train, config, ranks=ranks, timeout=120)
    return [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]


def _train(placement, config):
    return train(config, placement)


def test_a_non_finite_loss_stops_the_run_with_its_step(tmp_path):
    with pytest.raises(RunError, match=r"step 2: the loss is (nan|inf)"):
        _run(tmp_path, "optim=sgd optim.lr=1e38 train.clip_norm=null dp=2 train.global_batch=2", ranks=2)


def test_fewer_samples_than_a_batch_and_a_step_with_no_labels(tmp_path):
    rows = [{"input_ids": [1, 2, 3], "labels": [-100] * 3}] * 4 + [{"input_ids": [1, 2, 3]}] * 3
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = f"data=tokens data.path={tmp_path}/rows.jsonl data.shuffle=false data.seq_len=4"
    lines = _run(tmp_path, f"{data} dp=2 train.global_batch=4 train.steps=4", ranks=2)
    assert [(line["step"], line["tokens"]) for line in lines] == [(1, 0), (2, 6), (3, 2), (4, 4)]
    assert (lines[0]["loss"], lines[0]["grad_norm"]) == (0, 0)
    assert lines[-1].keys() >= {"loss", "grad_norm", "lr", "step_seconds", "peak_memory_bytes"}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("lr_schedule=constant", [1, 1, 1, 1, 1, 1]),
        ("lr_schedule=constant lr_schedule.warmup_steps=4", [0.25, 0.5, 0.75, 1, 1, 1]),
        ("lr_schedule=linear lr_schedule.warmup_ratio=0.25", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("lr_schedule=cosine lr_schedule.warmup_steps=2", [0.5, 1, 1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
        (
            "lr_schedule=wsd lr_schedule.warmup_steps=0 lr_schedule.decay_fraction=0.5 lr_schedule.final_ratio=0.1",
            [1, 1, 1, 1, 0.7, 0.4],
        ),
    ],
)
def test_learning_rates(schedule, rates):
    config = compose(f"{schedule} optim.lr=1 train.steps=6".split())
    assert [learning_rate(config, step) for step in range(1, 7)] == pytest.approx(rates)


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_only_the_warm_up_differs_from_that_of_transformers_and_by_one_step(name):
    config = compose(f"lr_schedule={name} lr_schedule.warmup_ratio=0.21 optim.lr=1 train.steps=20".split())
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (theirs,) = transformers.get_scheduler(name, optimizer, 5, 20).lr_lambdas
    expected = [theirs(step if step <= 5 else step - 1) for step in range(1, 21)]
    assert [learning_rate(config, step) for step in range(1, 21)] == pytest.approx(expected)


def test_the_norm_of_a_large_gradient_is_exact():
    grad = torch.full((20_000, 600), 1e-3)
    assert owned_square_sum([Shard.whole("big", grad.shape)], [grad]).sqrt() == pytest.approx(12**0.5, rel=1e-5)


def test_an_axis_without_its_plugin_is_refused(monkeypatch):
    monkeypatch.setattr(plugin, "installed_plugins", dict)
    config = compose(["parallel.sharding=2"])
    with pytest.raises(RequestError, match="no installed plugin serves sharding"):
        plugin.plugins_for(config, resolve_degrees(config.parallel))
