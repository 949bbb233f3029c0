"""`model.config` on top of a config.json, in either of the spellings that published files have."""

import json

import pytest
import transformers

from launcher.config import compose
from launcher.errors import RequestError
from launcher.models.architecture import load_architecture

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
NEW = {"rope_parameters": YARN | {"rope_theta": 1e6}}
OLD = {"rope_scaling": YARN, "rope_theta": 1e6}


def loaded(folder, *changes):
    words = ["model=hf", f"model.path={folder}", *(f"model.config.{change}" for change in changes)]
    return load_architecture(compose(words).model)


@pytest.mark.parametrize("stored", [NEW, OLD, NEW | OLD], ids=["new", "old", "both"])
@pytest.mark.parametrize("is_composite", [False, True])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("rope_theta=2e6", ("yarn", 4.0, 2e6)),
        ("rope_parameters.rope_theta=2e6", ("yarn", 4.0, 2e6)),
        ("rope_scaling.factor=8.0", ("yarn", 8.0, 1e6)),
        ("rope_parameters.factor=8.0", ("yarn", 8.0, 1e6)),
        ("rope_scaling={rope_type:linear,factor:2.0}", ("linear", 2.0, 1e6)),
        ("rope_scaling=null", ("default", None, 1e6)),
    ],
)
def test_a_rotary_setting_changes_just_itself(stored, is_composite, change, expected, tmp_path):
    values = {"model_type": "llama", "max_position_embeddings": 2048} | stored
    values = {"model_type": "llava", "text_config": values} if is_composite else values
    (tmp_path / "config.json").write_text(json.dumps(values))
    rope = loaded(tmp_path, f"text_config.{change}" if is_composite else change).get_text_config().rope_parameters
    assert (rope["rope_type"], rope.get("factor"), rope["rope_theta"]) == expected


def test_a_preset_keeps_its_base_under_new_scaling():
    request = compose(["model=smollm2_135m", "model.config.rope_scaling={rope_type:linear,factor:2.0}"])
    rope = load_architecture(request.model).rope_parameters
    assert (rope["rope_type"], rope["rope_theta"]) == ("linear", 1e5)


def test_text_settings_at_the_top_reach_the_text_model(tmp_path):
    transformers.LlavaConfig().save_pretrained(tmp_path)
    text = loaded(tmp_path, "rope_theta=5e6", "head_dim=32").text_config
    assert (text.rope_parameters["rope_theta"], text.head_dim) == (5e6, 32)


def test_one_base_for_two_kinds_of_layer_is_refused_with_a_fix_that_works(tmp_path):
    transformers.Gemma3Config().save_pretrained(tmp_path)
    with pytest.raises(RequestError, match="each kind of layer") as caught:
        loaded(tmp_path, "rope_theta=5e6")
    key = caught.value.problems[0].fix.removeprefix("set model.config.")
    assert loaded(tmp_path, f"{key}=5e6").text_config.rope_parameters[key.split(".")[2]]["rope_theta"] == 5e6


def test_a_misspelt_key_of_a_part_is_refused(tmp_path):
    transformers.LlavaConfig().save_pretrained(tmp_path)
    with pytest.raises(RequestError, match=r"did you mean model\.config\.text_config\.num_hidden_layers"):
        loaded(tmp_path, "text_config.num_hiden_layers=2")


@pytest.mark.parametrize("preset", ["qwen3_5_9b", "gemma4_31b"])
def test_a_misspelt_key_of_a_presets_part_is_refused(preset):
    with pytest.raises(RequestError, match=r"did you mean model\.config\.text_config\.num_hidden_layers"):
        load_architecture(compose([f"model={preset}", "model.config.text_config.num_hiden_layers=2"]).model)
