"""A folder that `from_pretrained` loads gives the same tensors, or a refusal with the true cause."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import core_model_loading as conversions

from launcher.checkpoint import open_checkpoint
from launcher.checkpoint.published.computed import values_of
from launcher.checkpoint.published.matching import Target, match_tensors
from launcher.checkpoint.published.tracing import gathered
from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.checkpoint.safetensors_file import read_safetensors
from launcher.config import compose
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.testing import assert_parity
from launcher.verification.reference import Reference
from launcher.verification.trial import plan_trial
from scripts.tiny_models import published_model
from tests.checkpoint.helpers import assert_equal, flip, launch, weights_of
from tests.checkpoint.models import make_model, stored_weights
from tests.checkpoint.published.folders import assert_same, config_in, opened, ours, rewrite, tensors_in, theirs, train
from tests.jobs.runs import metrics
from tests.parity.harness import expand, slow

COMPOSITE = ["qwen3_5", *map(slow, ("llama4", "llava", "qwen3_vl_moe", "qwen2_5_vl", "mllama", "kimi_k25", "emu3"))]
CONVERTED = ["sarvam_moe", *map(slow, ("lara_mini", "dory", "inkling2_text", "ernie4_5_vl_moe", "bamba", "gemma4"))]


@pytest.mark.parametrize("model_type", [*COMPOSITE, *CONVERTED])
def test_a_published_folder_is_loaded_imported_and_exported_unchanged(model_type, tmp_path):
    published_model(model_type).save_pretrained(base := tmp_path / "base")
    model = theirs(base)
    assert_same(ours(base), model)
    assert launch("import", base, tmp_path / "imported") == 0
    assert_same({name: one.float() for name, one in weights_of(tmp_path / "imported").items()}, model)
    assert launch("export", tmp_path / "imported", tmp_path / "out") == 0
    assert_equal(tensors_in(tmp_path / "out"), tensors_in(base))


@pytest.mark.parametrize(
    ("operations", "targets"),
    [
        ([conversions.Interleave(dim=1)], ["a"]),
        ([conversions.Interleave(dim=1, inverse=True), conversions.Chunk(dim=1)], ["a", "b"]),
        ([conversions.Transpose(0, 2), conversions.Chunk(dim=0)], ["a", "b"]),
    ],
)
def test_conversions_are_followed_element_by_element(operations, targets, tmp_path):
    whole = torch.randn(3, 8, 4)
    converter = conversions.WeightConverter("saved", list(targets), operations)
    real = converter.copy(["saved"], list(targets), operations=operations)
    real.add_tensor("a", "saved", "saved", whole)
    expected = real.convert("a")
    save_file({"saved": whole}, tmp_path / "file")
    saved = read_safetensors(tmp_path / "file")

    shapes = {name: tuple(tensor.shape) for name, tensor in expected.items()}
    match = match_tensors(Target(shapes, {}, conversions=[converter]), {"saved": (3, 8, 4)})
    found = {name: gathered(shapes[name], places, saved) for name, places in match.places.items()}
    assert_equal({name: values_of(tensor) for name, tensor in found.items()}, expected)
    back = [place.reversed(name) for name, places in match.places.items() for place in places]
    assert torch.equal(values_of(gathered(whole.shape, back, found)), whole)


@pytest.fixture
def llama(tmp_path):
    make_model("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_bin_files_are_read_without_running_them(tmp_path):
    model = make_model("llama")
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    file_of = {name: f"pytorch_model-{int('mlp' in name)}.bin" for name in state}
    for file in set(file_of.values()):
        torch.save({name: state[name] for name in state if file_of[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    assert_same(ours(tmp_path), theirs(tmp_path))
    assert opened(tmp_path)[1].check() == []

    file, values = tmp_path / "pytorch_model-1.bin", state["model.layers.0.mlp.up_proj.weight"]
    flip(file, file.read_bytes().index(values.numpy().tobytes()))
    with pytest.raises(RequestError, match="do not match their checksum"):
        opened(tmp_path)[1].check()
    torch.save({"weight": print}, tmp_path / "pytorch_model-1.bin")
    with pytest.raises(RequestError, match="not on the allow-list"):
        opened(tmp_path)
    torch.save(state, tmp_path / "pytorch_model-1.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(RequestError, match=r"before 1\.6"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", None, "holds none of model.safetensors"),
        ("adapter_config.json", "{}", "holds a peft adapter"),
        ("config.json", "{", "cannot be read as JSON"),
    ],
)
def test_a_folder_that_cannot_be_loaded_is_refused_with_the_cause(file, text, said, llama):
    (llama / file).write_text(text) if text else (llama / file).unlink()
    with pytest.raises(RequestError, match=said):
        opened(llama)


def test_tied_weights_that_differ_are_refused_and_the_fix_loads_both(llama):
    rewrite(llama, tie_word_embeddings=True)
    with pytest.raises(RequestError, match=r"set model\.config\.tie_word_embeddings=false"):
        opened(llama)[1].check()
    assert_same(ours(llama, "model.config.tie_word_embeddings=false"), theirs(llama))


def test_tensors_that_are_not_loaded_are_named(llama):
    rewrite(llama, tensors_in(llama) | {"mtp.layers.0.fc.weight": torch.ones(2)})
    (note,) = opened(llama, "model.config.num_hidden_layers=1")[1].check()
    assert note.endswith("model.layers.1.*, mtp.*")


def _as_preset(folder, *overrides):
    blueprint = Blueprint(compose(["model=tiny", f"model.path={folder}", *overrides]).model)
    return PretrainedWeights(str(folder), blueprint).check()


def test_a_preset_is_compared_with_the_folder(tmp_path):
    sizes = compose(["model=tiny"]).model.config
    make_model("llama", **sizes, eos_token_id=7).save_pretrained(tmp_path)
    assert _as_preset(tmp_path) == []
    rewrite(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    with pytest.raises(RequestError, match=r"(?s)rope_parameters is .*10000.* here and .*500000.*use model=hf"):
        _as_preset(tmp_path)
    (note,) = _as_preset(tmp_path, "model.config.rope_theta=2e4")
    assert "20000" in note


@pytest.mark.parametrize("model_type", ["llama", slow("qwen3_5"), slow("gemma3")])
def test_embeddings_grow_by_the_mean_of_their_rows(model_type, tmp_path):
    published_model(model_type).save_pretrained(tmp_path)
    found, old = ours(tmp_path, "model.config.vocab_size=104"), theirs(tmp_path).state_dict()
    grown = [name for name in found if found[name].shape != old[name].shape]
    assert any("embed_tokens" in name for name in grown)
    for name in grown:
        assert torch.equal(found[name][:101], old[name])
        torch.testing.assert_close(found[name][101:], old[name].mean(dim=0).expand(3, -1))


@pytest.mark.slow
def test_embeddings_grow_where_the_text_models_keys_are_at_the_top(tmp_path):
    published_model("qwen2_5_vl").save_pretrained(base := tmp_path / "base")
    config = config_in(base)
    (base / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    assert launch("import", base, tmp_path / "imported", "model.config.vocab_size=104") == 0
    assert launch("export", tmp_path / "imported", tmp_path / "out") == 0
    assert theirs(tmp_path / "out").lm_head.out_features == config_in(tmp_path / "out")["vocab_size"] == 104


def test_grown_embeddings_that_are_frozen_are_named_and_none_shrinks(llama):
    notes = opened(llama, "model.config.vocab_size=104", "model.lora.r=2")[1].check()
    assert "model.trainable=[lm_head.weight,model.embed_tokens.weight]" in notes[-1]
    with pytest.raises(RequestError, match=r"is \[101, 32\] there and \[99, 32\]"):
        opened(llama, "model.config.vocab_size=99")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mp=2", "sharding=3 sharding_stage=3", "pp=2"])
def test_grown_embeddings_are_alike_on_every_layout(layout, llama):
    words = f"model=hf model.path={llama} model.config.vocab_size=107 data.seq_len=16 cluster.device=cpu {layout}"
    assert_parity(*expand(words), steps=1)


def test_a_fault_in_the_loader_does_not_reach_the_reference_of_verify(llama, monkeypatch):
    trial = plan_trial(compose(["model=hf", f"model.path={llama}", "data.seq_len=16"]), 1, 16, llama.parent)
    monkeypatch.setattr(PretrainedWeights, "read_into", lambda self, name, box, target: target.zero_())
    assert_equal({name: one.detach() for name, one in Reference(trial).parameters.items()}, tensors_in(llama))


def test_a_model_that_needs_images_is_refused_for_that():
    with pytest.raises(RequestError, match="is an encoder-decoder model"):
        Blueprint(compose(["model=hf", "model.type=udop"]).model)


def test_a_plain_module_is_imported(tmp_path):
    state = torch.nn.Linear(3, 2).state_dict()
    torch.save(state, tmp_path / "w.pt")
    own = ["model=hf", "model._target_=torch.nn.Linear", "model.input_shape=[3]"]
    assert launch("import", tmp_path / "w.pt", tmp_path / "out", *own, "model.args={in_features:3,out_features:2}") == 0
    assert_equal(weights_of(tmp_path / "out"), state)


def test_an_import_for_lora_leaves_the_adapters_to_the_run(llama, tmp_path):
    assert launch("import", llama, tmp_path / "imported", "model.lora.r=2") == 0
    found = {name.replace(".base_layer", ""): one for name, one in weights_of(tmp_path / "imported").items()}
    assert_equal(found, stored_weights(theirs(llama)))
    assert all(".lora_" in name for name in open_checkpoint(tmp_path / "imported").metadata.fresh)


@pytest.mark.slow
def test_a_lora_run_from_an_import_starts_as_one_from_the_folder_does(llama, tmp_path):
    assert launch("import", llama, tmp_path / "imported", "model.lora.r=2") == 0
    assert train(llama, tmp_path / "a", f"model.lora.r=2 checkpoint.resume={tmp_path / 'imported'}") == 0
    assert train(llama, tmp_path / "b", "model.lora.r=2") == 0
    assert metrics(tmp_path / "a")[0]["loss"] == metrics(tmp_path / "b")[0]["loss"]
