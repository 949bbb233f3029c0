"""An export is the source folder with the trained tensors replaced."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from launcher.checkpoint import export_config, export_hf, open_checkpoint
from launcher.checkpoint.export_source import find_base
from launcher.checkpoint.export_tokenizer import byte_tokenizer, chat_of
from launcher.checkpoint.origin import Origin, origin_of
from scripts.tiny_models import published_model
from tests.checkpoint.helpers import assert_equal, launch, weights_of
from tests.checkpoint.models import make_model
from tests.checkpoint.published.folders import config_in, rewrite, tensors_in, theirs, train
from tests.parity.harness import slow

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At nine."}]
HEAD = {"mtp.fc.weight": torch.randn(4, 4).bfloat16(), "mtp.router.bias": torch.randn(4)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on Llama 4 in bf16 as published, with an extra head and other files."""
    folder = tmp_path_factory.mktemp("llama4")
    published_model("llama4").bfloat16().save_pretrained(base := folder / "base")
    rewrite(base, tensors_in(base) | HEAD)
    for name in ("preprocessor_config.json", "tokenizer.model", "LICENSE", "model.gguf", "original/params.json"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(json.dumps({"file": name}))
    assert train(base, folder / "run", "train.router_aux_weight=0") == 0
    return folder


def test_class_names_towers_heads_and_files_are_the_sources(trained, tmp_path, capsys):
    base, out = trained / "base", tmp_path / "out"
    assert launch("export", trained / "run", out, "--dtype=bf16") == 0
    said = capsys.readouterr().out
    assert "Checked: from_pretrained loads it" in said
    assert "model.gguf, original/" in said
    assert "mtp.*" in said
    for name in ("preprocessor_config.json", "tokenizer.model", "LICENSE", "generation_config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()

    before, after = tensors_in(base), tensors_in(out)
    assert before.keys() == after.keys()
    idle = [name for name in before if not name.startswith("language_model.")]
    assert_equal({name: after[name] for name in idle}, {name: before[name] for name in idle})
    assert config_in(out)["architectures"] == ["Llama4ForConditionalGeneration"]
    model = transformers.Llama4ForConditionalGeneration.from_pretrained(out)
    learnt = {name: tensor.bfloat16() for name, tensor in weights_of(trained / "run/checkpoints/step_1").items()}
    assert_equal(model.language_model.state_dict(), learnt)
    assert not torch.equal(learnt["lm_head.weight"], before["language_model.lm_head.weight"])


def test_a_source_that_has_moved_or_changed_is_noticed(trained, tmp_path, capsys):
    base, run, moved = trained / "base", trained / "run", tmp_path / "moved"
    base.rename(moved)
    try:
        assert launch("export", run, tmp_path / "bare") == 0
        assert "--source" in capsys.readouterr().err
        assert config_in(tmp_path / "bare")["architectures"] == ["Llama4ForCausalLM"]
        assert launch("export", run, tmp_path / "whole", "--source", moved, "--no-check") == 0
        assert tensors_in(tmp_path / "whole").keys() == tensors_in(moved).keys()

        shutil.copytree(moved, base)
        rewrite(base, {name: tensor + 1 for name, tensor in tensors_in(base).items()})
        assert launch("export", run, tmp_path / "mixed") == 2
        assert "other weights than when the run began" in capsys.readouterr().err
    finally:
        shutil.rmtree(base, ignore_errors=True)
        moved.rename(base)


def test_a_source_is_found_where_the_run_was_resumed(trained, tmp_path):
    metadata = open_checkpoint(trained / "run").metadata
    resumed = replace(metadata, origin=metadata.origin | {"path": str(tmp_path / "gone")})
    assert find_base(resumed, None, pytest.fail).folder == trained / "base"
    other, warnings = replace(resumed, origin=resumed.origin | {"fingerprint": "another model's"}), []
    assert find_base(other, None, warnings.append) is None
    assert "--source" in warnings[0]


@pytest.mark.slow
def test_a_prediction_head_that_is_stored_as_one_more_layer_is_carried_through(tmp_path, capsys):
    """DeepSeek-V3 has its multi-token prediction head so."""
    published_model("deepseek_v3").save_pretrained(base := tmp_path / "base")
    last = {name: tensor for name, tensor in tensors_in(base).items() if name.startswith("model.layers.3.")}
    head = {name.replace("layers.3.", "layers.4."): tensor + 1 for name, tensor in last.items()}
    head["model.layers.4.eh_proj.weight"] = torch.randn(64, 128)
    rewrite(base, tensors_in(base) | head)
    assert train(base, tmp_path / "run") == 0
    out = tmp_path / "out"
    assert launch("export", tmp_path / "run", out, "--dtype=fp32") == 0
    assert "untrained: model.layers.4.*" in capsys.readouterr().out
    assert_equal({name: tensor for name, tensor in tensors_in(out).items() if "layers.4." in name}, head)
    assert config_in(out)["num_nextn_predict_layers"] == 1


def test_an_overwritten_source_is_named_though_no_tensor_is_needed_from_it(tmp_path, capsys):
    make_model("llama").save_pretrained(base := tmp_path / "base")
    assert launch("import", base, tmp_path / "a") == 0
    rewrite(base, {name: tensor + 1 for name, tensor in tensors_in(base).items()})
    assert launch("export", tmp_path / "a", tmp_path / "out", "--no-check") == 0
    assert "other weights than when the run began" in capsys.readouterr().err


def test_the_check_stops_a_wrong_export_and_says_when_it_has_no_room(tmp_path, monkeypatch, capsys):
    make_model("llama", vocab_size=30_000).save_pretrained(tmp_path / "base")
    assert launch("import", tmp_path / "base", tmp_path / "a") == 0
    assert launch("export", tmp_path / "a", tmp_path / "small", "--max-memory=8MiB") == 0
    assert "Not checked" in capsys.readouterr().out

    def swapping(folder, tensors, stream, write=export_hf._write_weights):
        up, gate = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate"))
        write(folder, tensors | {up: tensors[gate]}, stream)

    monkeypatch.setattr(export_hf, "_write_weights", swapping)
    assert launch("export", tmp_path / "a", tmp_path / "out") == 1
    assert "its logits differ" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.float16, "train.precision=bf16"),
        slow(torch.float32, "train.precision=bf16 mp=2"),
        slow(torch.float32, "train.precision=bf16 sharding=2 sharding_stage=3"),
        slow(torch.float32, "train.precision=fp16 pp=2"),
        slow(torch.float32, "train.precision=bf16 engine=deepspeed"),
        slow(torch.bfloat16, "sharding=2"),
    ],
)
def test_frozen_weights_come_out_bit_for_bit(dtype, layout, tmp_path):
    make_model("llama").to(dtype).save_pretrained(base := tmp_path / "base")
    assert train(base, tmp_path / "run", f"model.freeze=[embed_tokens,layers.0] {layout}") == 0
    assert launch("export", tmp_path / "run", tmp_path / "out") == 0
    before, after = tensors_in(base), tensors_in(tmp_path / "out")
    frozen = [name for name in before if "embed" in name or "layers.0" in name]
    assert_equal({name: after[name] for name in frozen}, {name: before[name] for name in frozen})
    assert config_in(tmp_path / "out")["dtype"] == "float32"


@pytest.mark.slow
def test_adapters_are_merged_into_the_unrounded_weights(tmp_path):
    make_model("llama").save_pretrained(base := tmp_path / "base")
    assert train(base, tmp_path / "run", "model.lora.r=2 train.precision=bf16") == 0
    assert launch("export", tmp_path / "run", tmp_path / "out") == 0
    layer, held = "model.layers.0.mlp.up_proj", weights_of(tmp_path / "run/checkpoints/step_1")
    change = 2 * held[f"{layer}.lora_B.default.weight"] @ held[f"{layer}.lora_A.default.weight"]
    assert torch.equal(tensors_in(tmp_path / "out")[f"{layer}.weight"], tensors_in(base)[f"{layer}.weight"] + change)


@pytest.mark.slow
def test_weights_that_were_trained_before_they_were_frozen_are_kept(tmp_path):
    make_model("llama").save_pretrained(base := tmp_path / "base")
    assert train(base, tmp_path / "a") == 0
    start = f"checkpoint.resume={tmp_path / 'a'} checkpoint.weights_only=true"
    assert train(base, tmp_path / "b", f"model.freeze=[layers.0] {start}") == 0
    assert launch("export", tmp_path / "b", tmp_path / "out") == 0
    assert_equal(tensors_in(tmp_path / "out"), weights_of(tmp_path / "b/checkpoints/step_1"))


def test_the_source_of_a_checkpoint_without_a_record_is_worked_out(trained):
    metadata = replace(open_checkpoint(trained / "run").metadata, origin={})
    assert origin_of(metadata) == Origin(str(trained / "base"), has_weights=True)


def test_the_runs_changes_reach_the_config_and_the_tensors(tmp_path):
    make_model("llama").save_pretrained(base := tmp_path / "base")
    rewrite(base, tensors_in(base) | HEAD, note="kept")
    changes = ["model.config.num_hidden_layers=1", "model.config.vocab_size=104", "model.config.rope_theta=5e5"]
    assert train(base, tmp_path / "run", " ".join(changes)) == 0
    out = tmp_path / "out"
    assert launch("export", tmp_path / "run", out) == 0
    assert tensors_in(out).keys() == {name for name in tensors_in(base) if "layers.1" not in name}
    config = theirs(out).config
    assert (config.num_hidden_layers, config.vocab_size, config.rope_parameters["rope_theta"]) == (1, 104, 5e5)
    assert config_in(out).items() >= {"rope_theta": 5e5, "torch_dtype": "float32", "note": "kept"}.items()


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
FACTORS = {"short_factor": [1.5] * 48, "long_factor": [2.0] * 48}
BY_LAYER = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6}}
BY_LAYER |= {"sliding_attention": {"rope_type": "default", "rope_theta": 2e4}}


@pytest.mark.parametrize(
    ("model_type", "rope", "old"),
    [
        ("llama", YARN | {"rope_theta": 5e5}, {"rope_theta": 5e5, "rope_scaling": YARN}),
        ("gpt_neox", {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, {"rotary_emb_base": 5e5, "rotary_pct": 0.5}),
        ("gemma3_text", BY_LAYER, {"rope_theta": 2e6, "rope_local_base_freq": 2e4}),
        (
            "phi3",
            FACTORS | {"rope_type": "longrope", "rope_theta": 5e5},
            {"rope_scaling": FACTORS | {"type": "longrope"}},
        ),
        ("qwen3_moe", {"rope_theta": 5e5}, {"rope_theta": 5e5, "num_experts": 128}),
    ],
)
def test_the_config_has_the_keys_that_transformers_4_reads(model_type, rope, old):
    config = transformers.AutoConfig.for_model(model_type, rope_parameters=dict(rope))
    values = export_config.for_transformers_4(json.loads(config.to_json_string()), type(config), pytest.fail)
    assert values.items() >= old.items()


def _teach_to_chat(tmp_path, *more):
    base, tokenizer = tmp_path / "base", byte_tokenizer()
    make_model("llama", vocab_size=257, bos_token_id=None, eos_token_id=256).save_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<eos>"})
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "<stop>"]})
    tokenizer.chat_template = "the template that came with the model"
    tokenizer.save_pretrained(base)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": CHAT}))
    (template := tmp_path / "own.jinja").write_text(TEMPLATE)
    data = ["data=chat", f"data.path={tmp_path / 'rows.jsonl'}", f"data.chat_template={template}", "data.seq_len=40"]
    steps = ["train.steps=60", "train.global_batch=1", "optim.lr=1e-2", "cluster.device=cpu"]
    model = ["model=hf", f"model.path={base}", "model.config.vocab_size=259"]
    assert launch(*model, *data, *steps, f"run.dir={tmp_path / 'run'}", *more) == 0
    template.unlink()


@pytest.mark.slow
def test_an_adapter_comes_with_its_template(tmp_path):
    _teach_to_chat(tmp_path, "model.lora.r=2", "train.steps=1")
    assert launch("export", tmp_path / "run", tmp_path / "out", "--format=peft") == 0
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (served.chat_template, served.eos_token) == (TEMPLATE, "<stop>")


def test_a_base_model_is_served_with_the_template_and_the_stop_that_it_learnt(tmp_path):
    _teach_to_chat(tmp_path)
    out = tmp_path / "out"
    assert launch("export", tmp_path / "run", out) == 0

    served = transformers.AutoTokenizer.from_pretrained(out)
    assert (served.chat_template, served.eos_token, config_in(out)["eos_token_id"]) == (TEMPLATE, "<stop>", 258)
    prompt = served.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    answer = theirs(out).generate(**prompt, max_new_tokens=24)[0, prompt["input_ids"].shape[1] :]
    assert served.decode(answer) == "At nine.<stop>"
    settings = json.loads((out / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<turn>", "<stop>"]


def test_a_template_that_no_row_went_through_is_not_exported(trained, tmp_path):
    (file := tmp_path / "own.jinja").write_text(TEMPLATE)
    metadata = open_checkpoint(trained / "run").metadata

    def template_with(**data):
        config = metadata.config | {"data": metadata.config["data"] | {"chat_template": str(file), **data}}
        return chat_of(replace(metadata, config=config), lambda _: None).get("template")

    assert template_with(kind="text") is None
    assert template_with(kind="chat") == template_with(mixture=[{"path": "a"}, {"kind": "chat"}]) == TEMPLATE


def test_a_damaged_file_of_the_source_is_named(tmp_path, capsys):
    make_model("llama").save_pretrained(base := tmp_path / "base")
    assert launch("import", base, tmp_path / "a") == 0
    (base / "tokenizer_config.json").write_text("{")
    assert launch("export", tmp_path / "a", tmp_path / "out") == 2
    assert "tokenizer_config.json: it cannot be read as JSON" in capsys.readouterr().err
