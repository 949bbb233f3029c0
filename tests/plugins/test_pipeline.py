from itertools import product

import pytest

from tests.parity.harness import assert_parity, model_folder, on_ranks, parity_config, refusal, slow

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipe"]


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("llama", "pp=2 schedule=gpipe mp=2 sequence_parallel=true", 4),
        ("gpt2", "pp=2 schedule=1f1b dp=2", 8),
        ("gemma2", "pp=2 schedule=interleaved sharding=2 sharding_stage=2", 8),
        ("granite", "pp=2 schedule=zero_bubble sharding=2 sharding_stage=3 train.recompute=true", 8),
        ("llama", "pp=2 schedule=dualpipe mp=2", 4),
        ("qwen3", "pp=2 schedule=zero_bubble dp=2", 8),
        ("llama_7_layers", "pp=3", 4),
        ("llama_7_layers", "pp=2 stage_layers=[6,1] train.micro_batch=2", 4),
        ("llama", "pp=2 sharding=2 mp=2 sharding_stage=3", 4),
        slow("llama", "pp=2 sharding=2 mp=2 sharding_stage=3 order=[mp,sharding,pp]", 4),
        slow("llama_7_layers", "pp=2 schedule=interleaved stages_per_rank=3", 4),
        slow("llama_7_layers", "pp=3 schedule=dualpipe", 6),
        slow("llama_7_layers", "pp=3 schedule=zero_bubble", 3),
        slow("llama", "pp=4 schedule=gpipe", 1),
    ],
)
def test_matches_one_process(model, layout, batch):
    """The clip threshold is small, so a norm that missed a stage would show in the weights too."""
    assert_parity(model, layout, batch)


def test_unclipped_gradients_are_not_rescaled_by_the_schedule():
    assert_parity("llama", "pp=2", clip=0)


def _pairs():
    shardings = [f"sharding=2 sharding_stage={stage}" for stage in (1, 2, 3)]
    pipelines = [f"pp=2 schedule={schedule}" for schedule in SCHEDULES]
    yield "dp=2 mp=2"
    yield from map(" ".join, product(shardings, ["dp=2", "mp=2"]))
    yield from map(" ".join, product(pipelines, ["dp=2", "mp=2", *shardings]))
    yield from (f"pp=2 sharding=2 mp=2 order={order}" for order in ("[pp,sharding,mp]", "[mp,sharding,pp]"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", list(_pairs()))
@pytest.mark.parametrize("model", ["llama", "qwen3", "gpt2", "gemma2", "granite"])
def test_every_pair_of_axes(model, layout):
    assert_parity(model, layout, batch=8)


def _held(trainer):
    return sorted(
        {name.split(".")[2] if ".layers." in name else name for name, _ in trainer.job.model.named_parameters()}
    )


def test_a_rank_builds_only_its_own_stages():
    ranks = on_ranks(parity_config(model_folder("qwen2"), "pp=2 schedule=zero_bubble"), _held)
    assert ranks == [["0", "3", "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"], ["1", "2"]]


@pytest.mark.parametrize(
    ("layout", "batch", "expected"),
    [
        ("pp=5", 8, ["parallel.pp:", "5 stages", "4 layers", "parallel.pp=4"]),
        ("pp=3 schedule=dualpipe", 8, ["6 stages", "parallel.schedule=1f1b"]),
        ("pp=4 dp=2", 4, ["train.global_batch:", "2 microbatches", "train.global_batch=8"]),
        ("pp=2 schedule=dualpipe", 3, ["train.global_batch=4"]),
        ("pp=2 schedule=interleaved", 5, ["whole rounds", "train.global_batch=6"]),
        ("pp=2 stage_layers=[1,2]", 4, ["parallel.stage_layers:", "[2, 2]"]),
    ],
)
def test_refusals_say_what_would_do(layout, batch, expected):
    message = refusal("llama", layout, batch=batch)
    assert [part for part in expected if part not in message] == []
