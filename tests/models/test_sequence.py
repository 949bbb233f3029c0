"""The styles `sequence_begin` and `sequence_end`, against plain loops."""

import pytest
import torch
from safetensors.torch import save_model

from launcher.config import compose
from launcher.errors import RequestError
from launcher.testing import assert_parity as verify
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from tests.models.own_models import Framed
from tests.parity.harness import (
    CLIP,
    LR,
    MOMENTUM,
    SEQ_LEN,
    assert_parity,
    assert_same_steps,
    expand,
    on_ranks,
    parity_config,
    record_steps,
    refusal,
    slow,
)
from tests.parity.models import VOCAB
from tests.parity.reference import Step, uneven_rows

HERE = "tests.models.own_models"
BY_SEQUENCE = "mp=2 sequence_parallel=true"
FRAMED = f"model._target_={HERE}.Framed model.plan.head_counts=[n] model.plan.head_widths=[all] {BY_SEQUENCE}"
WIDE = f"model.plan._target_={HERE}.wide_region"
LAYERS = [f"layers.{n}.norm" for n in range(4)]
WATCHED = ["stem", *LAYERS, "norm", "last"]


def _between(begin, end):
    styles = (f"{name}:sequence_{side}" for name, side in ((begin, "begin"), (end, "end")) if name)
    return f"model.plan.styles={{{','.join(styles)}}}"


def _plain_steps(model):
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM), uneven_rows(8, SEQ_LEN, VOCAB)
    for batch in (rows[:4], rows[4:]):
        logits = torch.cat([model(torch.tensor([row["input_ids"]]))[0, :-1] for row in batch])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([n for row in batch for n in row["labels"][1:]]))
        optimizer.zero_grad()
        loss.backward()
        grads = {name: one.grad.clone() for name, one in model.named_parameters()}
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        yield Step(
            loss.item(), norm.item(), grads, {name: one.detach().clone() for name, one in model.named_parameters()}
        )


def _lengths_and_steps(trainer):
    """The number of tokens that some modules work on in the first row, which is full, where this rank runs them."""
    seen = {}
    for name, module in trainer.job.model.named_modules():
        if name in WATCHED and isinstance(module, torch.nn.Linear | torch.nn.LayerNorm):
            module.register_forward_hook(
                lambda _, args, result, name=name: seen.update({name: args[0].shape[1]} | seen)
            )
    return seen, record_steps(trainer)


@pytest.mark.parametrize(
    ("overrides", "mixing", "split"),
    [
        (f"{WIDE} pp=2", None, ["stem", *LAYERS, "norm"]),
        (_between("layers.1", "layers.2"), 0, LAYERS[1:3]),
        slow(f"{_between('layers.1', 'last')} pp=2 stage_layers=[2,2]", 0, [*LAYERS[1:], "norm", "last"]),
        slow(
            f"{_between('stem', 'layers.2')} sharding=2 sharding_stage=3 train.recompute=true", 3, ["stem", *LAYERS[:3]]
        ),
        slow(f"{WIDE} engine=deepspeed sharding=2 sharding_stage=2", None, ["stem", *LAYERS, "norm"]),
    ],
)
def test_the_region_is_where_the_plan_puts_it_and_matches_a_plain_loop(overrides, mixing, split, tmp_path):
    torch.manual_seed(0)
    model = Framed(mixing)
    save_model(model, tmp_path / "model.safetensors")
    arguments = "" if mixing is None else f"model.args.mixing={mixing}"
    ranks = on_ranks(parity_config(tmp_path, f"{FRAMED} {overrides} {arguments}"), _lengths_and_steps)
    lengths = {name: length for seen, _ in ranks for name, length in seen.items()}
    assert lengths == dict.fromkeys(WATCHED, 22) | dict.fromkeys(split, 11)
    assert_same_steps([steps for _, steps in ranks], list(_plain_steps(model)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "begin", "end", "layout"),
    [("llama", "layers.1", "norm", "cp=2"), ("gpt2", "h.2", "ln_f", ""), ("mixtral", None, "norm", "ep=2")],
)
def test_a_hugging_face_model_takes_the_styles_too(model, begin, end, layout):
    assert_parity(model, f"{BY_SEQUENCE} {layout} {_between(begin, end)}")


@pytest.mark.slow
def test_an_adapter_on_a_head_inside_the_region_matches_one_process():
    plan = "model.plan.styles={head:sequence_end,words:replicated}"
    lora = "model.lora.r=2 model.lora.target_modules=[up,head]"
    verify(*expand(f"{FRAMED} {plan} {lora} data.seq_len=15 train.global_batch=2 cluster.device=cpu"), steps=2)


def _dropped(trainer):
    seen = []
    trainer.job.model.drop.register_forward_hook(lambda module, args, result: seen.append((result == 0).tolist()))
    trainer.train_step()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("begin", "alike"), [("stem", False), ("layers.0", True)])
def test_dropout_differs_between_ranks_only_inside_the_region(begin, alike):
    common = "data.seq_len=16 train.global_batch=2 cluster.device=cpu model.args.dropout=0.5"
    first, second = on_ranks(compose(expand(f"{FRAMED} {common} {_between(begin, None)}")), _dropped)
    assert first and (first == second) == alike


@pytest.mark.parametrize(
    ("begin", "end", "overrides", "message"),
    [
        ("layers.2", "layers.1", "", "no layer runs from layers.2 to layers.1"),
        ("norm", "last", "", "no layer runs from norm to last"),
        ("layers.1.mlp", None, "", "sequence_begin is inside a layer, at layers.1.mlp"),
        (None, "layers.*", "", "both layers.0 and layers.1 have the style sequence_end"),
        ("layers", None, "", "layers runs 0 times"),
        ("words", None, "", "the first argument of words is not a hidden state"),
        ("drop", None, "", "drop returns its argument as it is"),
        (None, "head", "", "is split by word, and needs all tokens"),
        (None, "norm", "model.args.quirk=in_place", "changes the result of norm in place"),
        ("stem", "norm", "model.args.quirk=tied", "is used both between stem and norm, and outside them"),
        ("stem", "norm", "model.args.quirk=peeks", "is used both between stem and norm, and outside them"),
        ("layers.1", None, "model.args.mixing=2", "cannot be split from layers.1 to layers.3: its layers need all"),
        ("layers.2", None, "pp=2 stage_layers=[2,2]", "a pipeline cut beside layers.1 is not between layers.2 and"),
    ],
)
def test_a_region_that_would_not_be_exact_is_refused(begin, end, overrides, message):
    config = compose(expand(f"{FRAMED} data.seq_len=16 {overrides} {_between(begin, end)}"))
    with pytest.raises(RequestError) as error:
        preflight(config, resolve_topology(config.parallel))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("model", "begin", "end", "message"),
    [
        ("mixtral", "layers.1", None, "take in every layer that has experts"),
        ("qwen2", None, "lm_head", "name a module inside model"),
    ],
)
def test_experts_stay_inside_the_region_and_the_head_outside(model, begin, end, message):
    assert message in refusal(model, f"{BY_SEQUENCE} {_between(begin, end)}")
