"""Models with their dropout on, on real ranks, against a plain loop."""

from functools import cache

import pytest
import torch
import transformers

from tests.parity import harness
from tests.parity.harness import assert_same_steps, on_same_ranks, parity_config, record_steps, scratch, slow
from tests.parity.models import MODELS, VOCAB
from tests.randomness.plain import exact_dropout
from tests.tasks import harness as tasks
from tests.tasks import tiny

BATCH = 4
_OPT = {"vocab_size": VOCAB, "hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
RANDOM = {
    "gpt2": ("gpt2", MODELS["gpt2"][1] | {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}),
    "gpt2_hidden": ("gpt2", MODELS["gpt2"][1] | {"embd_pdrop": 0.1, "resid_pdrop": 0.1}),
    "gemma2": ("gemma2", MODELS["gemma2"][1] | {"attention_dropout": 0.2}),
    "mixtral": ("mixtral", MODELS["mixtral"][1] | {"router_jitter_noise": 0.2, "num_local_experts": 4}),
}


@cache
def folder_of(name):
    model_type, values = RANDOM[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **values))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder := scratch() / f"random_{name}")
    return folder


@cache
def expected_of(name):
    with exact_dropout(BATCH):
        return harness.reference(folder_of(name), BATCH, harness.STEPS)


def assert_parity(name, layouts):
    mode = "train.dropout=exact" if name in ("gpt2", "gemma2") else ""
    configs = [parity_config(folder_of(name), f"{mode} {layout}") for layout in layouts]
    for layout, ranks in zip(layouts, on_same_ranks(configs, record_steps, timeout=600), strict=True):
        try:
            assert_same_steps(ranks, expected_of(name))
        except AssertionError as error:
            raise AssertionError(f"{layout}: {error}") from error


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("gpt2", ["mp=2 sequence_parallel=true train.micro_batch=2", "cp=2"]),
        slow("gpt2", ["dp=2 train.micro_batch=2", "sep=2", "pp=2 train.recompute=true"]),
        slow("gpt2", ["dp=1", "train.micro_batch=4 train.recompute=selective"]),
        slow("gpt2", ["mp=2", "sharding=2 sharding_stage=3", "pp=2 schedule=zero_bubble", "dp=2 engine=deepspeed"]),
        slow("gpt2", ["mp=2 sep=2 sequence_parallel=true", "sep=2 cp=2 train.recompute=selective", "mp=2 pp=2"]),
        slow("gpt2", ["mp=2 sequence_parallel=true train.compile=true train.compile_backend=aot_eager"]),
        slow("gpt2_hidden", ["mp=2 sequence_parallel=true train.recompute=true", "cp=2 train.micro_batch=2"]),
        slow("gemma2", ["mp=3", "sep=3", "cp=3"]),
        slow("mixtral", ["ep=2", "mp=2 sequence_parallel=true", "sep=2 train.recompute=true"]),
    ],
)
def test_a_causal_model_matches_one_process(name, layouts):
    assert_parity(name, layouts)


@cache
def _bert_steps():
    model = tiny.auto_class("bert").from_pretrained(
        tasks.folder_of("bert"), attn_implementation="eager", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1
    )
    batches = [tiny.rows("bert")[step * tasks.BATCH : (step + 1) * tasks.BATCH] for step in range(tasks.STEPS)]
    with exact_dropout(tasks.BATCH):
        return tiny.train_plainly(
            "bert", model, batches, lambda all_: torch.optim.SGD(all_, harness.LR, harness.MOMENTUM), harness.CLIP
        )


@pytest.mark.parametrize(
    "layouts",
    [["mp=2"], slow(["dp=2", "pp=2 train.recompute=true"]), slow(["mp=2 sharding=2", "pp=2 mp=2"]), slow(["mp=3"])],
)
def test_bert_matches_one_process(layouts):
    own = "train.dropout=exact model.config.hidden_dropout_prob=0.1 model.config.attention_probs_dropout_prob=0.1"
    tasks.assert_parity([("bert", f"{own} {layout}") for layout in layouts], lambda _: _bert_steps())
