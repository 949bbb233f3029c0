"""Frozen weights and LoRA, against a plain loop with peft's own model."""

import re

import peft
import pytest
import torch
import transformers

from launcher.cli.main import main
from launcher.testing import assert_parity as verify
from tests.examples.commands import commands_in, launch
from tests.jobs.runs import metrics
from tests.parity.harness import (
    CLIP,
    LR,
    MOMENTUM,
    SEQ_LEN,
    assemble,
    assert_close,
    expand,
    model_folder,
    on_ranks,
    parity_config,
    pieces,
    record_steps,
    refusal,
    slow,
)
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows

LORA = "model.lora.r=3 model.lora.alpha=5"
WITH_HEAD = "model.lora.target_modules=[v_proj,lm_head]"


def _load(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    if hasattr(model.config, "router_aux_loss_coef"):
        model.set_experts_implementation("eager")  # Grouped matmuls refuse these odd widths.
    return model


def _from_the_start(trainer):
    if "lm_head" in trainer.blueprint.adapted:
        trainer.job.task.chunk_logits = 400  # The head's adapter then runs once a chunk.
    return pieces(trainer.state(), "weight"), record_steps(trainer)


def _plain_steps(model, batch):
    """The gradients of the trained parameters, and all weights, after each of two steps."""
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    optimizer, rows = (
        torch.optim.SGD(trained.values(), lr=LR, momentum=MOMENTUM),
        uneven_rows(2 * batch, SEQ_LEN, VOCAB),
    )
    for step in (rows[:batch], rows[batch:]):
        predicted = sum(label != -100 for row in step for label in row["labels"][1:])
        optimizer.zero_grad()
        for row in step:
            logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
            targets = torch.tensor(row["labels"][1:])
            (torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / predicted).backward()
        grads = {name: one.grad.clone() for name, one in trained.items()}
        torch.nn.utils.clip_grad_norm_(trained.values(), CLIP)
        optimizer.step()
        yield grads, {name: one.detach().clone() for name, one in model.named_parameters()}


def _assert_matches(name, layout, prepare, batch=4):
    path = model_folder(name)
    ranks = on_ranks(parity_config(path, f"{layout} train.router_aux_weight=0", batch), _from_the_start)
    model = _load(path).train()
    prepare(model, assemble([start for start, _ in ranks]))
    for index, (grads, weights) in enumerate(_plain_steps(model, batch)):
        seen = [steps[index] for _, steps in ranks]
        assert_close(assemble([step[1] for step in seen]), grads, f"step {index + 1}: the gradient")
        assert_close(assemble([step[2] for step in seen]), weights, f"step {index + 1}: the value")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow("llama", "mp=3 train.recompute=true"),
        ("gpt2", "mp=2 pp=2 sequence_parallel=true schedule=zero_bubble"),
        ("llama", "sharding=2 cp=2 sharding_stage=3"),
        ("qwen2", "sharding=2 engine=deepspeed sharding_stage=3"),
        slow("qwen2", "sharding=2 mp=2 engine=deepspeed sharding_stage=2"),
        slow("qwen2", "dp=2 sep=2 engine=deepspeed sharding_stage=1 offload=true"),
        slow("qwen2_moe", "ep=2 sharding=2 mp=2"),
        slow("llama", "pp=2 sharding=2 sharding_stage=2"),
        slow("llama", "pp=2 dp=2 schedule=interleaved offload=true"),
        slow("qwen3", "sep=2 mp=2"),
        ("qwen2", f"{WITH_HEAD} mp=2"),
        slow("qwen2", f"{WITH_HEAD} mp=2 pp=2 sequence_parallel=true"),
        slow("qwen2", f"{WITH_HEAD} sharding=2 cp=2 sharding_stage=3"),
        slow("qwen2", f"{WITH_HEAD} sharding=2 engine=deepspeed sharding_stage=3"),
    ],
)
def test_lora_matches_peft_in_one_process(name, layout):
    def adapt(model, start):
        linears = torch.nn.Linear, transformers.Conv1D
        names = [key for key, module in model.named_modules() if isinstance(module, linears) and key != "lm_head"]
        names = ["v_proj", "lm_head"] if WITH_HEAD in layout else names
        settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules=names, fan_in_fan_out=name == "gpt2")
        peft.inject_adapter_in_model(settings, model)
        assert not model.load_state_dict({key: start[key] for key in start if "lora_A" in key}, strict=False)[1]

    _assert_matches(name, f"{LORA} {layout}", adapt)


@pytest.mark.parametrize(
    ("name", "patterns", "trained", "layout"),
    [
        # The first stage has nothing to train.
        (
            "qwen2",
            "model.freeze=[embed_tokens,layers.0,layers.1]",
            r"layers\.[23]|model\.norm|lm_head",
            "pp=2 sharding=2",
        ),
        # Only one mp rank holds a row's bias, and the other must not end its backward pass sooner.
        ("llama_7_layers", "model.freeze=['*'] model.trainable=[o_proj.bias]", r"o_proj\.bias", "mp=2"),
        slow("qwen2", "model.freeze=[model]", "lm_head", "mp=2 pp=2"),
        slow("qwen2", "model.freeze=[model]", "lm_head", "sharding=2 sharding_stage=3"),
        slow("llama", "model.freeze=[lm_head]", "layers|norm", "pp=2 schedule=dualpipe"),
        slow("qwen2", "model.freeze=[self_attn]", "^(?!.*self_attn)", "sharding=2 engine=deepspeed"),
        slow("mixtral", "model.freeze=[embed_tokens,self_attn,gate]", "experts|norm|lm_head", "ep=2 dp=2"),
    ],
)
def test_frozen_parameters_stay_and_the_rest_match(name, patterns, trained, layout):
    def freeze(model, start):
        for key, parameter in model.named_parameters():
            parameter.requires_grad = bool(re.search(trained, key))

    _assert_matches(name, f"{patterns} {layout}", freeze)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.freeze=[embed_token]", "model.freeze: the pattern 'embed_token' matches nothing"),
        ("model.freeze=['*']", "every parameter is frozen"),
        ("model.trainable=[norm]", "nothing is frozen"),
        ("model.lora.alpha=8", "model.lora.r: is 0"),
        (f"{LORA} model.lora.target_modules=[norm]", "name some of these layers: q_proj, k_proj"),
    ],
)
def test_a_request_that_would_train_the_wrong_weights_is_refused(overrides, message):
    assert message in refusal("llama", overrides)


@pytest.mark.slow
def test_verify_knows_adapters_and_their_dropout():
    verify(*expand(f"{LORA} model.lora.dropout=0.1 mp=2 data.seq_len=16 cluster.device=cpu"))


def _logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(3, 20)[None]).logits


@pytest.mark.parametrize(("name", "targets"), [("gpt2", ""), slow("qwen2_moe", ""), slow("qwen2", "v_proj,lm_head")])
def test_the_example_resumes_and_exports_an_adapter_and_merged_weights_that_agree(
    name, targets, monkeypatch, tmp_path, capsys
):
    base, run = model_folder(name), tmp_path / "run"
    tiny = [f"model.path={base}", "data=tokens", "data.seq_len=21", "optim.lr=0.02"]
    tiny += [f"model.lora.target_modules=[{targets}]", f"data.path={parity_config(base, '').data.path}"]
    launch(monkeypatch, "lora/lora.yaml", run, *tiny, "train.steps=2")
    launch(monkeypatch, "lora/lora.yaml", run, *tiny, "train.steps=3", "parallel.mp=1")
    assert [step["step"] for step in metrics(run)] == [1, 2, 3]
    train, *exports = commands_in("lora/lora.yaml")
    assert main([*train, *tiny, f"run.dir={run}", "model.lora.alpha=1"]) == 2
    assert "model.lora.alpha was 16.0 and is 1.0" in capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    for command in exports:
        assert main(command) == 0
    adapted, merged = _logits(peft.PeftModel.from_pretrained(_load(base), "adapter")), _logits(_load("merged"))
    torch.testing.assert_close(adapted, merged, rtol=1e-4, atol=1e-4)
    assert (merged - _logits(_load(base))).abs().max() > 0.1
