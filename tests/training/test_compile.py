from dataclasses import replace

import pytest
import torch

from tests.parity import packed
from tests.parity.harness import assert_parity, model_folder, on_same_ranks, parity_config, slow
from tests.plugins.test_expert import favour_the_first_experts

AOT, INDUCTOR = (f"train.compile=true train.compile_backend={name}" for name in ("aot_eager", "inductor"))
# Nothing is compiled after the graph has been captured.
CAPTURED = "train.compile=true train.compile_backend=eager"


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("qwen3", f"{AOT} mp=2 train.recompute=true"),
        slow("llama", f"{AOT} pp=2 schedule=dualpipe sharding=2 sharding_stage=3"),
        slow("gpt2", f"{AOT} pp=2 mp=2 sequence_parallel=true"),
        slow("qwen3_moe", f"{AOT} ep=2 cp=2 sep=2"),
        slow("qwen3_moe", f"{AOT} ep=2 train.recompute=selective"),
        slow("qwen2_moe", f"{AOT} mp=2 sequence_parallel=true train.recompute=true"),
        slow("gemma2", f"{AOT} mp=2"),
        slow("llama", f"{AOT} engine=deepspeed sharding=2 sharding_stage=3"),
        slow("llama", f"{INDUCTOR} sharding=2 sharding_stage=3"),
        slow("llama_7_layers", f"{INDUCTOR} pp=2 mp=3 train.recompute=selective"),
        slow("mixtral", f"{INDUCTOR} ep=2 train.recompute=true"),
    ],
)
@pytest.mark.timeout(900)
def test_compiled_layers_match_one_process(model, layout):
    """Rows differ in length, so in a pipeline a layer is recomputed after a more general graph has been made."""
    assert_parity(model, layout, batch=8, timeout=850)


@pytest.mark.timeout(900)
def test_inductor_matches_one_process_on_packed_rows_with_selective_recomputation():
    layout = f"{INDUCTOR} mp=2 sequence_parallel=true train.recompute=selective train.micro_batch=4"
    packed.assert_packed_parity("llama", layout, timeout=850)


@pytest.mark.slow
def test_compiled_experts_that_get_no_tokens_match_one_process():
    assert_parity("mixtral", f"{AOT} ep=2", steps=1, change=favour_the_first_experts)


def _graphs(trainer, lengths):
    """The graphs that were made for rows of these lengths, and the reasons why any ended early."""
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    for step, length in enumerate(lengths):
        sizes = [length] if step % 2 or not trainer.config.data.pack else [2, 3, length - 5]
        rows = [[{"input_ids": [7] * size, "labels": [7] * size} for size in sizes]] * len(trainer.my_rows)
        samples = packed.samples_of(rows)
        trainer.train_step(samples=samples if trainer.config.data.pack else replace(samples, positions=None))
    return counters["stats"]["unique_graphs"], [" ".join(reason.split()) for reason in counters["graph_break"]]


def _configs(model, layouts):
    return [parity_config(model_folder(model), f"{CAPTURED} {layout}", seq_len=29) for layout in layouts]


ONE_GRAPH = {
    "mp=2": [2, 2],
    "mp=2 sequence_parallel=true data.pack=true train.recompute=selective": [2, 2],
    "sharding=2 sharding_stage=3 train.recompute=true": [2, 2],
    "pp=2 data.pack=true": [1, 2],
    "sep=2 data.pack=true": [2, 2],
}


@pytest.mark.parametrize("model", ["llama", slow("mistral"), slow("gpt2"), slow("qwen3"), slow("gemma2")])
def test_all_dense_layers_share_one_graph_and_the_loss_has_one(model):
    results = on_same_ranks(_configs(model, ONE_GRAPH), _graphs, [29, 29])
    # Every other layer of Gemma 2 has a window.
    extra = model == "gemma2"
    assert [list(ranks) for ranks in results] == [[(n + extra, []) for n in counts] for counts in ONE_GRAPH.values()]


def test_rows_of_any_length_need_one_more_graph():
    configs = _configs("llama", ["mp=2 sequence_parallel=true data.pack=true"])
    assert on_same_ranks(configs, _graphs, [29, 8, 16, 24, 9, 29]) == [((3, []), (3, []))]


def test_with_experts_only_the_exchange_is_outside_the_graphs():
    by_ep, by_mp = on_same_ranks(_configs("mixtral", ["ep=2", "mp=2"]), _graphs, [29, 29])
    assert by_mp == ((2, []), (2, []))
    for _, reasons in by_ep:
        assert reasons and all("function _visit" in reason for reason in reasons), reasons
