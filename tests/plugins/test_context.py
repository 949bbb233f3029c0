import random

import numpy as np
import pytest
import torch

from launcher.attention import blocks, kernels
from launcher.attention.documents import Documents
from launcher.config import compose
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.plugins.context import ring
from launcher.topology import resolve_degrees
from launcher.training.preflight import model_problems
from tests.parity.harness import assert_parity, refusal, slow

OTHERS = ["dp=2", "mp=2", "mp=3 sequence_parallel=true", "pp=2", "pp=2 schedule=zero_bubble"]


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("mistral", "cp=3 train.micro_batch=2", 4),
        ("gpt2", "cp=2 sep=2 train.recompute=true", 4),
        ("gemma2", "sep=3", 4),
        ("llama_2_heads", "sep=3", 4),
        ("llama", "cp=2 mp=2 sequence_parallel=true", 4),
        slow("qwen3", "sep=2 mp=3", 4),
        slow("granite", "cp=4", 4),
        slow("mistral", "sep=4", 4),
        *(slow("llama", f"{axis}=2 {other}", 8) for axis in ("sep", "cp") for other in OTHERS),
        *(slow("mistral", f"sep=2 sharding=2 sharding_stage={stage}", 4) for stage in (1, 2, 3)),
        *(slow("mistral", f"cp=2 sharding=4 sharding_stage={stage}", 4) for stage in (1, 2, 3)),
    ],
)
def test_matches_one_process(model, layout, batch):
    """21 tokens need padding, short rows leave ranks with no label, and Mistral's window is 4."""
    assert_parity(model, layout, batch)


@pytest.mark.parametrize("seed", range(40))
def test_blocks_cover_each_visible_pair_once(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(blocks, "_MASKED_QUERIES", chance.randint(1, 6))
    ranks = chance.randint(2, 4)
    length, window = 2 * ranks * chance.randint(1, 7), chance.choice([None, 1, 2, 5, 17])
    starts = sorted({0, *chance.sample(range(length), chance.randint(0, 3))})
    held = [ring.zigzag(length, ranks, rank) for rank in range(ranks)]
    covered = np.zeros((length, length), int)
    for mine in held:
        for theirs in held:
            found = list(ring.blocks_between(mine, theirs, window, [starts]))
            if theirs is mine:
                local = Documents.of([starts], length, torch.device("cpu")).within(mine)
                found += blocks.visible_blocks(range(length // ranks), range(length // ranks), window, local.starts)
            for block in found:
                queries, keys = np.concatenate(mine)[block.queries], np.concatenate(theirs)[block.keys]
                lead = np.arange(len(queries))[:, None] - np.arange(len(keys))
                seen = lead >= (-length if block.nearest is None else block.nearest)
                seen &= lead <= (length if block.furthest is None else block.furthest)
                assert seen.any(axis=1).all()
                covered[np.ix_(queries, keys)] += seen
    query, key = np.indices((length, length))
    document = np.searchsorted(starts, np.arange(length), side="right")
    assert (covered == (key <= query) & (query - key < (window or length)) & (document[query] == document[key])).all()


def test_zigzag_gives_every_rank_the_same_causal_work():
    work = {sum(position + 1 for span in ring.zigzag(64, 4, rank) for position in span) for rank in range(4)}
    assert len(work) == 1


@pytest.mark.parametrize(("dtype", "masked"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)])
def test_the_cuda_kernels_take_our_arguments(dtype, masked, monkeypatch):
    """On the meta device, which checks signatures and shapes but computes nothing."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    query, key = (torch.empty(2, heads, tokens, 16, dtype=dtype, device="meta") for heads, tokens in ((6, 9), (2, 7)))
    bias = query.new_empty(9, 7) if masked else None
    output, lse = kernels.forward(query, key, key, bias, False, 1.0)
    assert (output.shape, lse.shape) == (query.shape, query.shape[:3])
    grads = kernels.backward(output, query, key, key, output, lse, bias, False, 1.0)
    assert [grad.shape for grad in grads] == [query.shape, key.shape, key.shape]


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
HEADS = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("model_type", "values", "axis", "named"),
    [
        ("gpt_oss", HEADS | {"num_local_experts": 4, "attention_dropout": 0.1}, "sep", "attention_dropout=0.0"),
        ("bart", {"d_model": 32, "decoder_layers": 2, "vocab_size": 64}, "cp", "numbers its positions in its own way"),
        ("gpt2", SMALL | {"n_head": 4}, "cp", "model.config.attn_pdrop=0.0"),
        (
            "llama",
            HEADS | {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "sep",
            "rotary frequencies",
        ),
    ],
)
def test_what_a_path_cannot_honour_is_refused_by_name(model_type, values, axis, named):
    config = compose(["model=hf", f"parallel.{axis}=2"])
    config.model.type, config.model.config = model_type, values
    problems = list(model_problems(config, resolve_degrees(config.parallel), Blueprint(config.model)))
    assert any(problem.key == f"parallel.{axis}" and named in str(problem) for problem in problems), problems


def test_cp_that_does_not_fit_an_explicit_sharding():
    with pytest.raises(RequestError, match=r"parallel\.sharding to 2 or 4"):
        resolve_degrees(compose(["parallel.cp=2", "parallel.sharding=3"]).parallel)


def test_more_tokens_than_learned_positions():
    assert "data.seq_len=32 or less" in refusal("gpt2", "sep=2", seq_len=33)
