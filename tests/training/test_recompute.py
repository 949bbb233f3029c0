import gc

import pytest
import torch

from launcher.config import compose, freeze, thaw
from launcher.errors import RequestError
from launcher.operators.tape import Tape, costly
from tests.parity.harness import (
    STEPS,
    assert_parity,
    assert_same_steps,
    expand,
    model_folder,
    on_same_ranks,
    parity_config,
    record_steps,
    reference,
    slow,
)
from tests.parity.watching import MATMULS, Operators, once_settled

SELECTIVE = "train.recompute=selective"


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gpt2", f"{SELECTIVE} mp=2 pp=2 schedule=zero_bubble"),
        ("qwen3_moe", f"{SELECTIVE} ep=2 mp=2 sequence_parallel=true"),
        ("llama_7_layers", "train.recompute=2 pp=2 mp=2 sequence_parallel=true"),
        slow("llama_7_layers", f"{SELECTIVE} mp=3"),
        slow("gemma2", f"{SELECTIVE} sep=2 sharding=2 sharding_stage=2"),
        slow("mistral", f"{SELECTIVE} cp=2 pp=2 schedule=interleaved"),
        slow("qwen2_moe", f"{SELECTIVE} mp=2"),
    ],
)
def test_matches_one_process(model, layout):
    assert_parity(model, layout)


@pytest.mark.parametrize(("given", "value"), [("true", True), ("no", False), ("selective", "selective"), ("1", 1)])
def test_the_key_takes_a_switch_a_word_or_a_count(given, value, tmp_path):
    freeze(compose([f"train.recompute={given}"]), tmp_path / "config.yaml")
    assert repr(thaw(tmp_path / "config.yaml").train.recompute) == repr(value)


@pytest.mark.parametrize("given", ["-1", "1.5", "auto", "some"])
def test_other_values_are_refused(given):
    with pytest.raises(RequestError, match="true, false, selective, or a whole number"):
        compose([f"train.recompute={given}"])


def _runs_of_each_layer(trainer):
    layers, runs = [layer for stage in trainer.job.stages for layer in stage], []
    for index, layer in enumerate(layers):
        layer.input_layernorm.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    trainer.train_step()
    return [runs.count(index) // 4 for index in range(len(layers))]


def test_a_count_recomputes_that_many_layers_of_each_stage():
    layouts = ["stage_layers=[4,3] train.recompute=2", "schedule=interleaved stage_layers=[2,1,2,2] train.recompute=1"]
    configs = [parity_config(model_folder("llama_7_layers"), f"pp=2 {layout}") for layout in layouts]
    assert on_same_ranks(configs, _runs_of_each_layer) == [([2, 2, 1, 1], [2, 2, 1]), ([2, 1, 2, 1], [2, 2, 1])]


def _live_bytes():
    tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor and not one.is_meta)
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


def _work_and_memory(trainer):
    """A step's matmuls, attention calls and sums over mp, and the bytes that the layers keep of a microbatch."""
    layers, held, saved = trainer.job.layers, [], []
    gc.collect()  # An earlier layout's trainer must not go between the two counts.
    layers[0].register_forward_pre_hook(lambda *_: held.append(once_settled(_live_bytes)))
    layers[-1].register_forward_hook(lambda *_: held.append(once_settled(_live_bytes)))
    # Saved tensors are to have Python objects, which the count goes by.
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda one: saved.append(one.detach()) or saved[-1], lambda one: one
    )
    with Operators() as operators, hooks:
        trainer.train_step()
    work = [len(operators.named(*names)) for names in (MATMULS, ["_scaled_dot_product_flash_attention_for_cpu"])]
    sums = [one for one in operators.collectives() if one.group == "mp" and "gather" not in one.name]
    return (*work, len(sums)), held[1] - held[0]


def test_selective_repeats_no_matmul_attention_or_sum_and_keeps_only_their_results():
    common = "data.seq_len=64 train.global_batch=1 cluster.device=cpu cluster.backend=gloo mp=2 sequence_parallel=true"
    configs = [compose(expand(f"{common} train.recompute={how}")) for how in ("false", "selective", "true")]
    (plain, kept), (selective, kept_selectively), (full, _) = (r[0] for r in on_same_ranks(configs, _work_and_memory))
    assert selective == plain and all(more > fewer for more, fewer in zip(full, plain, strict=True))
    # For each token, half of: the input, q, k and v, attention's output and lse, the two sums, and gate and up.
    a_layer = 64 * 4 * (64 + 128 + 64 + 8 + 2 * 64 + 2 * 176) // 2 + torch.get_rng_state().nbytes
    assert kept_selectively == 4 * a_layer + 64 * 4 * 64 // 2 < kept


def _widest_saved(trainer):
    """The most tokens of any tensor of the model's width that the layers keep."""
    layers, tokens = trainer.job.layers, []

    def note(tensor):
        if (not isinstance(tensor, torch.nn.Parameter) and tensor._base is None) or tensor.ndim == 3:
            tokens.extend([tensor.shape[:-1].numel()] if tensor.shape[-1:] == (64,) else [])
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    layers[0].register_forward_pre_hook(lambda *_: hooks.__enter__())
    layers[-1].register_forward_hook(lambda *_: hooks.__exit__())
    trainer.train_step()
    return max(tokens)


def test_sequence_parallelism_keeps_its_slice_and_not_the_gathered_input():
    common = "data.seq_len=200 train.global_batch=1 cluster.device=cpu mp=2"
    layouts = ["", "sequence_parallel=true", "sequence_parallel=true model.lora.r=2"]
    configs = [compose(expand(f"{common} {layout}")) for layout in layouts]
    assert on_same_ranks(configs, _widest_saved) == [(200, 200), (100, 100), (100, 100)]


def _shift_the_scores_in_the_second_run(trainer):
    """As a GPU's rounding may, only so far that every token would go elsewhere."""

    class Shifted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.topk and torch._C._current_graph_task_id() != -1:
                args = (-args[0], *args[1:])
            return func(*args, **(kwargs or {}))

    for name in trainer.blueprint.parts.routers:
        router, mode = trainer.job.model.get_submodule(name), Shifted()
        router.register_forward_pre_hook(lambda *_, mode=mode: mode.__enter__() and None)
        router.register_forward_hook(lambda *_, mode=mode: mode.__exit__(None, None, None), always_call=True)


def test_a_recomputed_router_keeps_the_experts_that_it_chose():
    path, layouts = model_folder("mixtral"), ["ep=2 train.recompute=true", f"dp=2 {SELECTIVE}"]
    configs = [parity_config(path, layout) for layout in layouts]
    for ranks in on_same_ranks(configs, record_steps, _shift_the_scores_in_the_second_run):
        assert_same_steps(ranks, reference(path, 4, STEPS))


def test_a_result_that_the_model_changes_in_place_is_computed_again():
    tape, calls = Tape(selective=True, compiled=False), []

    def layer():
        with tape.running():
            (kept,), (changed,) = (costly(lambda n=n: calls.append(n) or [torch.ones(2)]) for n in range(2))
            return kept + changed.mul_(2)

    assert torch.equal(layer(), layer()) and calls == [0, 1, 1]
