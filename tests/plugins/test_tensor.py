import pytest
import torch

from launcher.config import compose
from tests.parity.harness import (
    assemble,
    assert_parity,
    assert_same_steps,
    expand,
    on_ranks,
    parity_config,
    record_steps,
    reference,
    refusal,
    slow,
)

LAYOUTS = ["mp=2", "mp=3", "mp=4", "dp=2 mp=2"]
QUICK = [
    ("llama", "mp=4", False),
    ("llama", "dp=2 mp=2", True),
    ("qwen2", "mp=3", True),
    ("qwen3", "mp=2", False),
    ("gpt2", "mp=3", False),
    ("gpt2", "mp=4", True),
]


@pytest.mark.parametrize(
    ("model", "layout", "by_sequence"),
    [
        case if case in QUICK else slow(*case)
        for model in ("llama", "qwen2", "qwen3", "gpt2")
        for layout in LAYOUTS
        for case in ((model, layout, False), (model, layout, True))
    ],
)
def test_matches_one_process(model, layout, by_sequence):
    """101 words, 10 heads over 2 key/value heads (GPT-2: 5 fused), a width of 50 and 21 tokens divide by none."""
    assert_parity(model, f"{layout} sequence_parallel={by_sequence}")


def test_replicated_head_norms_stay_equal_to_the_bit_under_adam():
    ranks = assert_parity("qwen3", "mp=3 train.micro_batch=2", steps=5, optim="adamw")
    copies = [
        values for steps in ranks for name, *_, values in steps[-1][2] if name.endswith("0.self_attn.k_norm.weight")
    ]
    assert len(copies) == 3
    assert all((copy == copies[0]).all() for copy in copies)


def test_biases_of_row_linears_are_added_once():
    assert_parity("llama_7_layers", "mp=2 train.recompute=true")


@pytest.mark.slow
def test_smollm2_135m_at_mp_4():
    path, options = "HuggingFaceTB/SmolLM2-135M", {"batch": 2, "steps": 1, "vocab": 49152}
    ranks = on_ranks(parity_config(path, "mp=4", **options), record_steps)
    assert_same_steps(ranks, reference(path, **options))


def _dropout_outputs(trainer):
    seen = {}
    layer = trainer.job.model.transformer.h[1]
    layer.register_forward_hook(lambda module, args, output: seen.update(layer=output.detach().clone()))
    layer.mlp.dropout.register_forward_hook(lambda module, args, output: seen.update(residual=output == 0))
    # What attention dropout would draw next.
    layer.attn.c_attn.register_forward_hook(lambda *_: seen.update(heads=torch.get_rng_state()))
    steps = record_steps(trainer)
    return {key: value.numpy() for key, value in seen.items()}, steps


def _with_dropout(layout):
    sizes = "model.config.n_layer=2 model.config.n_embd=32 model.config.n_head=4 model.config.vocab_size=256"
    common = f"model=gpt2 model.pretrained=false model.tokenizer=bytes {sizes} train.steps=1 train.global_batch=2"
    return on_ranks(compose(expand(f"{common} data.seq_len=16 cluster.device=cpu {layout}")), _dropout_outputs)


@pytest.mark.parametrize("by_sequence", [False, True])
def test_dropout_agrees_where_activations_are_replicated_and_differs_elsewhere(by_sequence):
    layout = f"mp=2 sequence_parallel={by_sequence}"
    (first, _), (second, _) = ranks = _with_dropout(layout)
    assert first["residual"].any()
    assert (first["residual"] == second["residual"]).all() != by_sequence
    assert (first["heads"] != second["heads"]).any()
    assert (first["layer"] == second["layer"]).all()

    kept, recomputed = (
        assemble([steps[0][1] for _, steps in run]) for run in (ranks, _with_dropout(f"{layout} train.recompute=true"))
    )
    assert all(torch.equal(kept[name], recomputed[name]) for name in kept)


def test_more_ranks_than_query_heads_is_refused():
    message = refusal("llama_2_heads", "mp=3")
    assert "parallel.mp: mp=3 is more than the model's 2 query heads" in message
    assert "parallel.mp=2" in message
