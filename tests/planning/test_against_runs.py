"""The plan against what real ranks send, and against what real tensors hold."""

import json
from statistics import fmean

import pytest
import torch

from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.planning.microbatch import SHARED
from launcher.training.loop import train
from launcher.training.trainer import Trainer
from tests.parity.harness import expand, model_folder
from tests.planning.test_plan import plan_of

SMALL = "data.seq_len=32 train.global_batch=4 train.steps=2 checkpoint.enabled=false cluster.device=cpu"
TIED = "model.config.tie_word_embeddings=true"
# Every token takes every expert. With a choice, the bytes depend on the router, which a plan takes to be even.
EVEN_MOE = "model=tiny_moe model.config.num_local_experts=2"
LAYOUTS = [
    "mp=2 sequence_parallel=true dp=2 train.recompute=true",
    f"pp=2 sharding=2 sharding_stage=3 {TIED}",
    "sep=2 cp=2 sharding_stage=2 train.precision=bf16",
    f"{EVEN_MOE} ep=2 sharding=2 dp=2",
]
MORE = [
    "mp=4 model.config.num_key_value_heads=2",
    f"pp=2 schedule=interleaved dp=2 {TIED}",
    f"pp=2 schedule=zero_bubble sharding=2 sharding_stage=2 {TIED}",
    "pp=2 schedule=dualpipe",
    f"{EVEN_MOE} ep=2 mp=2 sharding=2 sharding_stage=3",
    "model=tiny_moe mp=2 sequence_parallel=true",
    "cp=4 train.recompute=true",
    "mp=2 sequence_parallel=true train.recompute=selective",
    "mp=2 pp=2 sequence_parallel=true train.recompute=1",
    f"{EVEN_MOE} ep=2 train.recompute=selective",
    # Counted by torch's own groups, and not by our collectives.
    "mp=2 sharding=2 sharding_stage=3 sequence_parallel=true cluster.backend=gloo profile.intercept=true",
    *(
        f"engine=deepspeed sharding=2 sharding_stage={stage} model.config.hidden_size=512 profile.intercept=true"
        for stage in (1, 2, 3)
    ),
]


def train_rank(placement, config):
    train(config, placement)


@pytest.mark.parametrize("layout", [*LAYOUTS, *(pytest.param(layout, marks=pytest.mark.slow) for layout in MORE)])
def test_planned_bytes_are_those_counted_at_the_collectives(layout, tmp_path):
    plan = plan_of(" ".join([SMALL, *expand(layout), f"run.dir={tmp_path}"]))
    run_ranks(train_rank, plan.case.config, ranks=plan.case.degrees.world, timeout=200)
    sent = [rank["sent_bytes"] for rank in json.loads((tmp_path / "ranks.jsonl").read_text())["ranks"]]
    counted = {kind: fmean(one.get(kind, 0) for one in sent) for kind in set().union(*sent)}
    # The step's own metrics are under a thousand bytes, and the plan does not model them closely.
    assert plan.sent_bytes == pytest.approx(counted, rel=0.02, abs=1000)


def saved_for_backward(placement, config):
    """The bytes that autograd keeps of one microbatch, other than weights."""
    with connect(config, placement, ["mp"]) as groups:
        trainer = Trainer(config, groups)
        trainer.fill_weights()
        weights, saved = {weight.untyped_storage().data_ptr() for weight in trainer.job.model.parameters()}, {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.train_step()
        return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


@pytest.mark.parametrize("layout", ["mp=2 sequence_parallel=true train.precision=bf16", "model=tiny_moe", "gemma2"])
def test_fake_tensors_keep_what_real_ones_do(layout, tmp_path):
    words = expand(layout) if "=" in layout else ["model=hf", f"model.path={model_folder(layout)}", "data=tokens"]
    if "=" not in layout:
        (tmp_path / "full.jsonl").write_text(json.dumps({"input_ids": list(range(32))}))
        words.append(f"data.path={tmp_path / 'full.jsonl'}")
    plan = plan_of(" ".join([SMALL, "train.global_batch=2 train.micro_batch=2", *words]))
    case = plan.case
    kept = sum(case.microbatch[place].kept_bytes * count for place, count in (*case.loads[0].places, (SHARED, 1)))
    real = run_ranks(saved_for_backward, case.config, ranks=case.degrees.world, timeout=200)[0]
    assert kept == pytest.approx(real, rel=0.02)
