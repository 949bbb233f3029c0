import pytest
import torch

from launcher.comm import regions
from tests.parity.harness import assert_parity, model_folder, on_ranks, parity_config, refusal, slow

OTHERS = ["dp=2", "mp=2", "mp=2 sequence_parallel=true", "pp=2", "pp=2 schedule=dualpipe", "sep=2", "cp=2"]
OTHERS += [f"sharding=4 sharding_stage={stage}" for stage in (1, 2, 3)]


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("mixtral", "ep=3", 6),
        ("qwen2_moe", "ep=2 mp=2", 4),
        ("qwen3_moe", "ep=2 mp=2 sequence_parallel=true cp=2 sharding_stage=3", 4),
        ("qwen3_moe", "ep=2 pp=2 schedule=interleaved train.recompute=true", 4),
        ("mixtral", "mp=2 train.micro_batch=2", 4),
        slow("qwen2_moe", "ep=4 sharding=8 sharding_stage=3", 8),
        slow("qwen2_moe", "ep=2 sharding=4 pp=2 order=[moe_sharding,pp,sharding,ep]", 8),
        slow("qwen2_moe", "ep=2 sharding=2 mp=2 order=[ep,moe_sharding,sharding,mp]", 4),
        slow("qwen2_moe", "ep=2 mp=2 dp=2", 4),
        ("mixtral", "ep=2 sep=2 dp=2", 4),
        ("mixtral", "sharding=2 sharding_stage=3", 4),
        slow("mixtral", "ep=2 sharding=4 dp=2", 8),
        *(slow("mixtral", f"ep=2 {other}", 8) for other in OTHERS),
        *(slow("qwen2_moe", other, 8) for other in OTHERS),
    ],
)
def test_matches_one_process(model, layout, batch):
    """Gradients of experts and routers included, and the balance loss at the model's own coefficient."""
    assert_parity(model, layout, batch)


def favour_the_first_experts(model):
    """Every token gets a large first feature, which the routers turn into a choice of experts 0 and 1."""
    model.model.embed_tokens.weight[:, 0] = 100
    for layer in model.model.layers:
        layer.mlp.gate.weight[:2, 0] = torch.tensor([3.0, 2.9])


@pytest.mark.parametrize("layout", ["ep=2", slow("ep=2 sharding=4 sharding_stage=3")])
def test_a_rank_whose_experts_get_no_tokens(layout):
    ranks = assert_parity("mixtral", layout, steps=1, change=favour_the_first_experts)
    metrics = ranks[0][0][0]
    assert (metrics["expert_load_max"], metrics["expert_load_min"]) == (2.5, 0)


def _choices_sent(trainer):
    sent, all_to_all = [], regions.all_to_all
    regions.all_to_all = lambda tensor, *args: sent.append(len(tensor)) or all_to_all(tensor, *args)
    trainer.train_step()
    return sent[0]


def test_tokens_that_mp_ranks_share_are_dispatched_once():
    config = parity_config(model_folder("mixtral"), "ep=2 mp=2", seq_len=20)
    assert sum(on_ranks(config, _choices_sent)) == 20 * 2


def test_refusals():
    assert "parallel.ep: ep=2 splits experts, and this llama model has none" in refusal("llama", "ep=2")
    assert "parallel.ep: ep=6 is more than the 5 experts" in refusal("mixtral", "ep=6", batch=6)
