"""Adapters on experts, embeddings and tied heads, against plain peft in one process.

Every run starts from an adapter that peft made with both matrices random, since a B of zeros hides a wrong gradient.
"""

import json
import re
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from launcher.checkpoint.export_tokenizer import byte_tokenizer
from launcher.cli.main import main
from launcher.config import compose
from launcher.models.blueprint import Blueprint
from launcher.shards import Box
from launcher.testing import assert_parity as verify
from tests.checkpoint.helpers import assert_equal, launch, weights_of
from tests.parity.harness import (
    CLIP,
    LR,
    MOMENTUM,
    SEQ_LEN,
    assemble,
    assert_close,
    expand,
    model_folder,
    on_same_ranks,
    parity_config,
    record_steps,
    refusal,
    rows_file,
    scratch,
    slow,
)
from tests.parity.models import _LLAMA, _MOE, VOCAB
from tests.parity.reference import uneven_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

OTHER_MODELS = {
    # Its experts are stored [in, out], and have biases.
    "gpt_oss": _MOE | {"intermediate_size": 16, "num_local_experts": 4, "num_hidden_layers": 2, "sliding_window": 8},
    # Its embedding scales its result.
    "gemma3_text": _LLAMA | {"num_hidden_layers": 2, "sliding_window": 8},
}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ENDS = {"target_modules": ["embed_tokens", "v_proj", "lm_head"]}
CASES = {
    "experts": ("mixtral", EXPERTS | {"target_modules": ["q_proj"], "use_rslora": True}),
    "narrow_experts": ("qwen2_moe", EXPERTS | {"target_modules": ["o_proj"], "modules_to_save": ["model.norm"]}),
    "experts_alone": ("qwen3_moe", {"target_parameters": ["experts.down_proj"], "target_modules": []}),
    "turned_experts": ("gpt_oss", EXPERTS | {"target_modules": []}),
    "dense_experts": ("llama4", {"target_modules": ["q_proj", "down_proj"]}),
    "mixers": ("qwen3_5", {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]}),
    "wide_norms": ("olmo3", {"target_modules": ["k_proj", "o_proj"]}),
    "tied": ("llama", ENDS | {"use_rslora": True}),
    "tied_head": ("llama", {"target_modules": ["lm_head"]}),
    "untied": ("qwen2", ENDS | {"bias": "all"}),
    "scaled": ("gemma3_text", {"target_modules": ["embed_tokens"]}),
    "conv1d": ("gpt2", {"target_modules": ["wte", "c_attn", "c_proj"]}),
}


@cache
def base_of(model):
    if model not in OTHER_MODELS:
        return model_folder(model)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model, **OTHER_MODELS[model], initializer_range=0.1)
    folder = scratch() / f"{model}_to_adapt"  # The harness has other models of the same names.
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def load(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    if getattr(model.config, "router_aux_loss_coef", 0):
        model.set_experts_implementation("eager")
    return model


def save_adapter(model, folder, **settings):
    torch.manual_seed(1)
    adapted = peft.get_peft_model(load(base_of(model)), peft.LoraConfig(r=3, lora_alpha=5, **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return folder


@cache
def adapter_of(case):
    model, settings = CASES[case]
    return save_adapter(model, scratch() / f"adapter_{case}", **settings)


def by_our_names(model, value_of):
    """peft's trained tensors. Those of experts are unflattened as `ParamWrapper.get_delta_weight` does it."""
    tensors = {}
    for name, parameter in model.base_model.model.named_parameters():
        if not parameter.requires_grad:
            continue
        value, (wrapper, _, side) = value_of(parameter).detach().clone(), name.partition(".lora_")
        if side and (weight := getattr(model.base_model.model.get_submodule(wrapper), "parameter_name", None)):
            count = model.base_model.model.get_submodule(wrapper).num_experts
            value = value.unflatten(0, (count, -1)) if side[0] == "A" else value.unflatten(1, (-1, count)).movedim(2, 0)
            name = f"{wrapper}.{weight}_stacked_lora_{side[0]}"
        tensors[re.sub(r"\.modules_to_save\.default|(?<=experts)(\.base_layer)+", "", name)] = value
    return tensors


@cache
def trained_by_peft(case, also=None):
    """The model after two steps, and each step's gradients and new values. `also` matches more to train."""
    model = peft.PeftModel.from_pretrained(load(base_of(CASES[case][0])), adapter_of(case), is_trainable=True).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= bool(also and re.search(also, name))
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer, rows, steps = torch.optim.SGD(trained, lr=LR, momentum=MOMENTUM), uneven_rows(8, SEQ_LEN, VOCAB), []
    for batch in (rows[:4], rows[4:]):
        predicted = sum(label != -100 for row in batch for label in row["labels"][1:])
        optimizer.zero_grad()
        for row in batch:
            logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
            targets = torch.tensor(row["labels"][1:])
            (torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / predicted).backward()
        grads = by_our_names(model, lambda parameter: parameter.grad)
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        steps.append((grads, by_our_names(model, lambda parameter: parameter)))
    return model, steps


def overrides(case):
    return f"model.lora.path={adapter_of(case)} train.router_aux_weight=0"


DEEPSPEED = "sharding=2 engine=deepspeed sharding_stage"
LAYOUTS = {
    "two ranks": [
        ("experts", "ep=2 sharding=2"),
        ("experts", "mp=2"),
        ("narrow_experts", "ep=2 mp=2"),
        ("tied", "mp=2 sequence_parallel=true"),
        ("tied", "pp=2"),
        ("untied", "sharding=2 sharding_stage=3"),
    ],
    "two ranks, more": [
        ("experts", "sharding=2 sharding_stage=3 train.recompute=true"),
        ("experts", "mp=2 sequence_parallel=true train.recompute=selective"),
        ("experts", "pp=2 schedule=zero_bubble"),
        ("experts", "ep=2 sharding=2 train.compile=true train.compile_backend=aot_eager"),
        ("narrow_experts", "mp=2"),
        ("narrow_experts", "sharding=2 sharding_stage=3"),
        ("experts_alone", "ep=2 sep=2"),
        ("experts_alone", "mp=2"),
        ("turned_experts", "ep=2 sharding=2"),
        ("turned_experts", "mp=2"),
        ("tied", "sharding=2 cp=2 sharding_stage=3"),
        ("tied", "pp=2 schedule=dualpipe"),
        ("tied_head", "mp=2"),
        ("untied", "sep=2"),
        ("scaled", "mp=2"),
        ("conv1d", "mp=2"),
    ],
    "deepspeed": [
        ("experts", f"{DEEPSPEED}=3"),
        ("narrow_experts", f"{DEEPSPEED}=3"),
        ("experts_alone", f"{DEEPSPEED}=2"),
        ("tied", f"{DEEPSPEED}=3"),
        ("untied", f"{DEEPSPEED}=1"),
    ],
    "four ranks": [
        ("experts", "ep=2 sharding=4 sharding_stage=3"),
        ("experts", "ep=2 dp=2 mp=2 sequence_parallel=true"),
        ("experts", "mp=2 sharding=2 sharding_stage=2"),
        ("narrow_experts", "ep=2 sharding=2 pp=2"),
        ("tied", "mp=2 pp=2"),
        ("untied", "mp=2 sharding=2 sharding_stage=3"),
    ],
    "other blocks": [
        *((case, "mp=2") for case in ("dense_experts", "turned_experts", "mixers", "wide_norms")),
        ("dense_experts", "sharding=2 ep=2"),
    ],
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("group", ["two ranks", *map(slow, list(LAYOUTS)[1:])])
def test_adapters_match_peft_in_one_process(group):
    configs = [parity_config(base_of(CASES[case][0]), f"{overrides(case)} {how}") for case, how in LAYOUTS[group]]
    for (case, how), ranks in zip(LAYOUTS[group], on_same_ranks(configs, record_steps), strict=True):
        for index, (grads, weights) in enumerate(trained_by_peft(case)[1]):
            what, found = f"{case}, {how}, step {index + 1}", assemble([steps[index][2] for steps in ranks])
            assert_close(assemble([steps[index][1] for steps in ranks]), grads, f"{what}: the gradient")
            assert_close({name: found[name] for name in weights}, weights, f"{what}: the value")


@pytest.mark.slow
def test_in_bf16_and_compiled_the_gradients_are_those_of_peft():
    layouts = ("train.precision=bf16", "train.compile=true train.compile_backend=aot_eager")
    runs = [(case, how) for case in ("experts", "tied") for how in layouts]
    configs = [parity_config(base_of(CASES[case][0]), f"{overrides(case)} {how}") for case, how in runs]
    for (case, how), (steps,) in zip(runs, on_same_ranks(configs, record_steps), strict=True):
        found, expected = assemble([steps[0][1]]), trained_by_peft(case)[1][0][0]
        if "bf16" in how:
            # Rounding sends a few tokens to other experts, so only the gradient's direction is held.
            flat = [torch.cat([grads[name].flatten() for name in expected]) for grads in (found, expected)]
            assert torch.cosine_similarity(*flat, dim=0) > 0.95
        else:
            assert_close(found, expected, f"{case}, compiled: the gradient")


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(3, 20)[None]).logits


def train(case, run, layout):
    common = (
        f"model=hf model.path={base_of(CASES[case][0])} data=tokens data.path={rows_file(8)} data.seq_len={SEQ_LEN} "
        f"data.shuffle=false train.global_batch=4 train.clip_norm={CLIP} optim=sgd optim.lr={LR} "
        f"optim.momentum={MOMENTUM} cluster.device=cpu run.dir={run} train.steps=2"
    )
    return main(expand(f"{common} {layout}"))


@pytest.mark.parametrize(
    ("case", "trainable", "also", "first"),
    [
        ("experts", "[model.norm,gate]", r"model\.norm|gate\.weight", "ep=2 sharding=2"),
        slow("tied", "[input_layernorm,v_proj.weight]", r"input_layernorm|v_proj\.base_layer", "mp=2"),
        slow("tied_head", "[lm_head]", "embed_tokens", ""),
        slow("narrow_experts", "[experts.down_proj]", r"base_layer\.down_proj", "mp=2"),
        slow("turned_experts", "[sinks]", "sinks", ""),
        slow("experts_alone", "[]", None, ""),
        slow("scaled", "[]", None, ""),
        slow("conv1d", "[]", None, ""),
    ],
)
def test_a_resumed_run_exports_the_logits_that_peft_trains_to(case, trainable, also, first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = f"{overrides(case)} model.trainable={trainable} model.tokenizer=bytes"
    if first:
        assert train(case, "run", f"{request} {first} train.steps=1") == 0
    assert train(case, "run", request) == 0
    assert launch("export", "run", "adapter", "--format", "peft") == launch("export", "run", "merged") == 0
    expected, base = logits_of(trained_by_peft(case, also)[0]), base_of(CASES[case][0])
    for model in (peft.PeftModel.from_pretrained(load(base), "adapter"), load("merged")):
        torch.testing.assert_close(logits_of(model), expected, rtol=1e-4, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained("adapter").encode("ab") == byte_tokenizer().encode("ab")
    if case == "experts":
        assert "model.norm" in json.loads((tmp_path / "adapter/adapter_config.json").read_text())["modules_to_save"]
        assert not any("embed_tokens" in name for name in load_file("adapter/adapter_model.safetensors"))

    again, saved = blueprint_of(base, "model.lora.path=adapter"), weights_of(tmp_path / "run/checkpoints/step_2")
    held = {name: shape for name, shape in again.shapes.items() if again.starts_from_adapter(name)}
    assert held.keys() >= trained_by_peft(case, also)[1][0][0].keys()
    values = {name: again.initial_values(name, Box.whole(shape)) for name, shape in held.items()}
    assert_equal(values, {name: saved[name] for name in held})


@pytest.mark.slow
def test_an_export_keeps_what_the_starting_adapter_trained_and_the_run_froze(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(adapter_of("narrow_experts"), "start")
    request = "train.router_aux_weight=0 model.freeze=[model.norm]"
    assert train("narrow_experts", "run", f"{request} model.lora.path=start train.steps=1") == 0
    shutil.rmtree("start")
    request += " model.lora.r=3 model.lora.alpha=5 model.lora.target_modules=[o_proj,experts]"
    assert train("narrow_experts", "run", f"{request} model.lora.rslora=true") == 2
    assert "model.lora.rslora was False and is True" in capsys.readouterr().err
    assert train("narrow_experts", "run", request) == 0
    assert launch("export", "run", "adapter", "--format", "peft") == launch("export", "run", "merged") == 0
    adapted = peft.PeftModel.from_pretrained(load(base_of("qwen2_moe")), "adapter")
    torch.testing.assert_close(logits_of(adapted), logits_of(load("merged")), rtol=1e-4, atol=1e-4)


def blueprint_of(base, request):
    return Blueprint(compose(expand(f"model=hf model.path={base} {request}")).model)


def test_a_pattern_that_matches_linear_layers_stands_for_them_alone():
    def ends(patterns):
        blueprint = blueprint_of(base_of("qwen2_moe"), f"model.lora.r=2 model.lora.target_modules={patterns}")
        return {".".join(name.split(".")[-2:]) for name in blueprint.adapted}

    assert ends("[down_proj]") == {"shared_expert.down_proj"}
    assert ends("[experts,embed_tokens]") == {"experts.gate_up_proj", "experts.down_proj", "model.embed_tokens"}
    assert not any(name.startswith(("experts.", "model.")) for name in ends("['*']"))


def test_new_adapters_change_nothing_at_first_and_can_learn():
    blueprint = blueprint_of(base_of("mixtral"), "model.lora.r=2 model.lora.target_modules=[experts,embed_tokens]")
    trained = blueprint.shapes.keys() - blueprint.frozen
    zeros = {name for name in trained if not blueprint.initial_values(name, Box.whole(blueprint.shapes[name])).any()}
    assert zeros == {name for name in trained if name.endswith(("lora_B", "lora_embedding_A.default"))}
    assert len(trained) == 2 * len(zeros) == 2 * (4 * 2 + 1)


@pytest.mark.parametrize(
    ("change", "request_", "message"),
    [
        ({"use_dora": True}, "", "more than plain LoRA: it has use_dora=True"),
        ({"alpha_pattern": {"v_proj": 9}}, "", "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "", "init_lora_weights=pissa"),
        ({"peft_type": "IA3"}, "", "is of the type IA3"),
        ({"r": 4}, "", "and the model needs"),
        ({}, "model.lora.alpha=6", "model.lora.alpha: is 6.0, and the adapter"),
        ({}, "model.config.num_hidden_layers=2", "for which the model has no place"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(change, request_, message, tmp_path):
    file = shutil.copytree(adapter_of("tied"), tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert message in refusal("llama", f"model.lora.path={file.parent} {request_}")


@pytest.mark.slow
def test_joined_adapters_are_refused_with_a_fix_that_keeps_their_logits(tmp_path):
    folder, base = save_adapter("llama", tmp_path, **ENDS, ensure_weight_tying=True), base_of("llama")
    assert "set it to false in adapter_config.json" in refusal("llama", f"model.lora.path={folder}")
    before, file = logits_of(peft.PeftModel.from_pretrained(load(base), folder)), folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"ensure_weight_tying": False}))
    blueprint = blueprint_of(base, f"model.lora.path={folder}")
    model = peft.inject_adapter_in_model(
        peft.LoraConfig(r=3, lora_alpha=5, target_modules=list(blueprint.adapted)), load(base)
    )
    for name in blueprint.shapes.keys() - blueprint.frozen:
        model.get_parameter(name).data.copy_(blueprint.initial_values(name, Box.whole(blueprint.shapes[name])))
    torch.testing.assert_close(logits_of(model), before)


def test_other_bad_requests_name_their_cause(tmp_path):
    apart = save_adapter("llama", tmp_path / "apart", target_modules=["v_proj"], modules_to_save=["lm_head"])
    assert "apart, and the model ties them" in refusal("llama", f"model.lora.path={apart}")
    assert "has no adapter_config.json" in refusal("llama", f"model.lora.path={tmp_path}")
    file = shutil.copytree(adapter_of("tied_head"), tmp_path / "half") / "adapter_model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if "lora_B" not in key}, file)
    assert "and not lm_head.lora_B" in refusal("llama", f"model.lora.path={file.parent}")
    file.write_bytes(b"cut short")
    assert "cannot be read" in refusal("llama", f"model.lora.path={file.parent}")
    request = "model.lora.r=2 model.lora.target_modules=[experts] model.lora.dropout=0.1"
    assert "model.lora.dropout: adapters on stacked experts" in refusal("mixtral", request)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "layout"), [("narrow_experts", "ep=2 mp=2"), ("tied", "mp=2")])
def test_verify_starts_from_the_adapter_too(case, layout):
    base = base_of(CASES[case][0])
    verify(*expand(f"model=hf model.path={base} {overrides(case)} {layout} data.seq_len=16 cluster.device=cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "layout"), [("experts", "ep=2 sharding=2"), ("experts", "mp=2"), ("tied", "mp=2")])
def test_plan_counts_the_adapters(case, layout, capsys):
    base = base_of(CASES[case][0])
    request = expand(f"model=hf model.path={base} {overrides(case)} {layout} data.seq_len=16")
    model = trained_by_peft(case)[0]
    capsys.readouterr()
    assert launch("plan", *request, "--json") == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == sum(one.numel() for one in model.parameters())
