"""The model of `objective=reward`: how it is built and what it loads."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from launcher.config import compose
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.building import build_model
from tests.checkpoint.published.folders import opened, rewrite, tensors_in
from tests.parity.harness import model_folder
from tests.parity.models import VOCAB

REWARD = "objective=reward"


class Scorer(nn.Module):
    def __init__(self, outputs=1):
        super().__init__()
        self.table, self.value = nn.Embedding(50, 8), nn.Linear(8, outputs)

    def forward(self, input_ids):
        return self.value(self.table(input_ids))


def classifier(folder, labels=1):
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels, dtype=torch.float32).eval()


@pytest.mark.parametrize(("family", "body"), [("llama", "model"), ("gpt2", "transformer"), ("qwen3_moe", "model")])
def test_each_token_gets_the_score_of_the_row_that_ends_with_it(family, body):
    blueprint, _ = opened(model_folder(family), REWARD)
    assert (blueprint.parts.body, blueprint.parts.head, blueprint.vocab_size) == (body, "score", VOCAB)
    assert blueprint.plan.blocks and not blueprint.plan.splits_vocabulary
    assert (blueprint.looks_ahead, blueprint.mixes_tokens_itself, blueprint.needs_whole_sequences) == (None,) * 3

    theirs, model = classifier(model_folder(family)), build_model(blueprint.config, blueprint.hf_config)
    model.load_state_dict(theirs.state_dict())
    ids = torch.tensor([[5, 9, 3, 7]])
    scores = model(input_ids=ids, position_ids=torch.arange(4)[None], use_cache=False).logits
    torch.testing.assert_close(scores, torch.stack([theirs(ids[:, :end]).logits for end in range(1, 5)], dim=1))


def test_the_head_is_new_only_when_the_folder_is_a_language_model(tmp_path):
    _, weights = opened(model_folder("qwen3"), REWARD)
    notes = "\n".join(weights.check())
    assert "score.weight" not in weights and "score.weight: new" in notes and "no place for them: lm_head" in notes
    assert "stays random" in opened(model_folder("qwen3"), REWARD, "model.freeze=[score]")[1].check()[-1]

    classifier(model_folder("qwen3")).save_pretrained(tmp_path)
    _, weights = opened(tmp_path, REWARD)
    assert "score.weight" in weights and weights.check() == []
    rewrite(tmp_path, {name: one for name, one in tensors_in(tmp_path).items() if name != "score.weight"})
    with pytest.raises(RequestError, match=r"score\.weight is missing"):
        opened(tmp_path, REWARD)

    classifier(model_folder("qwen3"), labels=3).save_pretrained(tmp_path)
    with pytest.raises(RequestError, match="name a classifier with one label"):
        opened(tmp_path, REWARD)


def test_lora_trains_the_head_in_full():
    blueprint, _ = opened(model_folder("llama"), REWARD, "model.lora.r=2")
    assert [name for name in blueprint.shapes.keys() - blueprint.frozen if "lora" not in name] == ["score.weight"]


def test_a_module_of_ones_own_gives_one_score_a_token():
    own = [REWARD, "model=hf", f"model._target_={__name__}.Scorer"]
    blueprint = Blueprint(compose(own).model)
    assert (blueprint.parts.embedding, blueprint.parts.head, blueprint.vocab_size) == ("table", "value", 50)
    with pytest.raises(RequestError, match="one score for each"):
        Blueprint(compose([*own, "model.args.outputs=50"]).model)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.task=reward", "objective=lm needs a logit for each word"),
        ("model.task=sequence_classification objective=dpo", "use objective=reward"),
        ("objective=reward model.task=null", "set model.task=reward"),
        ("objective=reward model.task=sequence_classifier", "sequence_classification"),
        ("objective=reward model=hf model.type=mamba", "no sequence classifier of type 'mamba'"),
        ("objective=reward model=hf model.type=bert model.config.num_hidden_layers=1", "is no decoder"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(overrides, words):
    with pytest.raises(RequestError, match=r"model\.task") as refused:
        Blueprint(compose(overrides.split()).model)
    assert words in str(refused.value)
