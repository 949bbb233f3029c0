import json
from math import prod
from pathlib import Path

import pytest
import torch
import transformers

from launcher.checkpoint.published.presets import compare_preset
from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.config import compose
from launcher.errors import RequestError
from launcher.models.architecture import load_architecture
from launcher.models.blueprint import Blueprint
from launcher.shards import Box
from tests.parity.harness import model_folder, slow

PUBLISHED = Path(__file__).parents[1] / "data_files" / "published_configs"


def _blueprint(*overrides):
    return Blueprint(compose(overrides).model)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("smollm2_135m", 134_515_008),
        ("gpt2", 124_439_808),
        ("llama3_8b", 8_030_261_248),
        slow("llama3_70b", 70_553_706_496),
        slow("llama3_405b", 405_853_388_800),
        ("mixtral_8x7b", 46_702_792_704),
        ("qwen3_30b_a3b", 30_532_122_624),
        # Without the vision tower and the multi-token prediction head, which training on text does not load.
        slow("qwen3_5_9b", 8_953_803_264),
        slow("qwen3_5_35b_a3b", 34_660_610_688),
        slow("gemma4_31b", 31_273_088_876),  # 30.7B, and a vision tower.
        ("gpt_oss_20b", 20_914_757_184),
        slow("deepseek_v3", 671_026_419_200),
    ],
)
def test_presets_have_the_published_size_and_need_no_download(preset, parameters):
    blueprint = _blueprint(f"model={preset}", "model.path=nowhere/at-all")
    assert sum(map(prod, blueprint.shapes.values())) == parameters
    assert all(parameter.is_meta for parameter in blueprint.model.parameters())


@pytest.mark.parametrize("file", sorted(PUBLISHED.glob("*.json")), ids=lambda file: file.stem)
def test_presets_agree_with_the_published_configs(file):
    model = compose([f"model={file.stem}"]).model
    assert compare_preset(model, load_architecture(model), json.loads(file.read_text())) == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["smollm2_135m", "gpt2"])
def test_presets_compute_what_the_hub_models_do(preset):
    config = compose([f"model={preset}"]).model
    blueprint = Blueprint(config)
    ours, weights = (
        transformers.AutoModelForCausalLM.from_config(blueprint.hf_config),
        PretrainedWeights(config.path, blueprint),
    )
    for name, shape in blueprint.shapes.items():
        weights.read_into(name, Box.whole(shape), ours.state_dict()[name])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(config.path, dtype=torch.float32)
    ids = torch.arange(1000, 1050)[None]
    assert torch.equal(ours.eval()(ids).logits, theirs(ids).logits)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["model=hf"], "model.path: model=hf needs a model"),
        (["model=hf", "model.path=./no/such/folder"], "model.path: cannot find the model"),
        (["model.config.hiden_size=8"], "did you mean model.config.hidden_size"),
        (["model.config.num_attention_heads=7"], "model.config: "),
        (["model.config.num_key_value_heads=3"], "key/value heads"),
    ],
)
def test_bad_models_are_refused(overrides, said):
    with pytest.raises(RequestError) as error:
        _blueprint(*overrides)
    assert said in str(error.value)


def test_weights_that_do_not_fit_are_refused_by_name():
    path = str(model_folder("llama"))
    changed = _blueprint("model=hf", f"model.path={path}", "model.config.intermediate_size=64")
    with pytest.raises(RequestError, match=r"gate_proj.weight is \[50, 40\] there and \[64, 40\] in the model"):
        PretrainedWeights(path, changed)
