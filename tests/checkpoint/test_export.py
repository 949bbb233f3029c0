import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.checkpoint import Key, Metadata, export_hf
from launcher.checkpoint.export_tokenizer import byte_tokenizer
from tests.checkpoint.helpers import assert_equal, flip, launch, sample_state, weights_of, write_checkpoint
from tests.checkpoint.models import ARCHITECTURES, make_model, stored_weights


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_import_reshard_export_gives_what_save_pretrained_wrote(kind, tmp_path):
    model = make_model(kind)
    model.save_pretrained(tmp_path / "hf", max_shard_size="40kB")
    assert launch("import", tmp_path / "hf", tmp_path / "a") == 0
    assert_equal(weights_of(tmp_path / "a"), stored_weights(model))
    assert launch("reshard", tmp_path / "a", tmp_path / "b", "parallel.mp=2", "parallel.sharding=3") == 0
    assert launch("export", tmp_path / "b", tmp_path / "out") == 0

    original = {name: t for file in (tmp_path / "hf").glob("*.safetensors") for name, t in load_file(file).items()}
    assert_equal(load_file(tmp_path / "out" / "model.safetensors"), original)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    tokens = torch.arange(12)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_dtype_several_files_and_the_byte_tokenizer(tmp_path, monkeypatch):
    model = make_model("llama", vocab_size=256)
    model.save_pretrained(tmp_path / "hf")
    assert launch("import", tmp_path / "hf", tmp_path / "a", "model.tokenizer=bytes") == 0
    monkeypatch.setattr(export_hf, "_FILE_BYTES", 20_000)
    assert launch("export", tmp_path / "a", tmp_path / "out", "--dtype=bf16") == 0

    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), model.bfloat16().state_dict())
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path / "out"), "a <b> é\n語"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_the_tokenizer_and_generation_settings_travel_with_the_weights(tmp_path, capsys):
    model = make_model("llama")
    model.generation_config.eos_token_id = [5, 6]
    model.save_pretrained(tmp_path / "hf")
    assert launch("import", tmp_path / "hf", tmp_path / "a") == 0
    assert launch("export", tmp_path / "a", tmp_path / "bare") == 0
    assert "the export has none" in capsys.readouterr().err
    assert not list((tmp_path / "bare").glob("tokenizer*"))
    assert launch("export", tmp_path / "a", tmp_path / "out", "--tokenizer", tmp_path / "nowhere") == 2

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    tokenizer.save_pretrained(tmp_path / "hf")
    assert launch("export", tmp_path / "a", tmp_path / "out") == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "{{ messages }}"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id == [5, 6]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_dcp_loads_the_export_and_import_reads_it_back(tmp_path):
    state = sample_state() | {Key("weight", "large"): torch.randn(700, 1000)}
    metadata = Metadata(counters={"step": 7, "optimizer_step": 7}, aliases={"head": "embed"})
    source = write_checkpoint(tmp_path / "a", state, metadata)
    assert launch("export", source, tmp_path / "dcp", "--format=dcp", "--max-memory=8MiB") == 0

    expected = {"optimizer": {"state": {}}, "head": state["weight", "embed"]}
    for (slot, name), tensor in state.items():
        if slot == "weight":
            expected[name] = tensor
        else:
            expected["optimizer"]["state"].setdefault(name, {"step": torch.tensor(7.0)})[slot] = tensor
    loaded = torch.utils._pytree.tree_map(torch.zeros_like, expected)
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert_equal(loaded, expected)

    (tmp_path / "rules.yaml").write_text("rules:\n- drop: head\n- keep: '*'\n")
    assert launch("import", tmp_path / "dcp", tmp_path / "b", "--map", tmp_path / "rules.yaml") == 0
    assert launch("inspect", source, tmp_path / "b") == 0


@pytest.mark.parametrize("kind", ["hf", "dcp"])
def test_a_value_too_large_for_fp16_is_refused(kind, tmp_path, capsys):
    source = write_checkpoint(tmp_path / "a", {Key("weight", "loud"): torch.tensor([1.0, 1e5])})
    assert launch("export", source, tmp_path / "out", "--dtype=fp16", "--format", kind) == 2
    assert "loud: it holds values beyond 65504" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_weights_only_rescues_weights_beside_damaged_optimizer_state(tmp_path):
    state = {Key("weight", "w"): torch.ones(4), Key("exp_avg", "w"): torch.ones(4)}
    source = write_checkpoint(tmp_path / "a", state, ranks=1)
    flip(source / "rank_0.safetensors", -20)
    assert launch("export", source, tmp_path / "out") == 2
    assert launch("export", source, tmp_path / "out", "--weights-only") == 0
    assert_equal(load_file(tmp_path / "out" / "model.safetensors"), {"w": torch.ones(4)})
