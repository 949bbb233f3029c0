"""A saved head, for other classes than it was trained on."""

import pytest
import transformers

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.config import compose
from launcher.training.blueprints import blueprint_of
from tests.data.processors import TINY, save_model

RENAMED = "each class starts from what was learnt for another: happy from negative; sad from positive."


@pytest.mark.parametrize(
    ("stored", "wanted", "said"),
    [
        ("negative positive", "{0:happy,1:sad}", RENAMED),
        ("negative positive", "{0:negative,1:positive}", None),
        ("LABEL_0 LABEL_1", "{0:happy,1:sad}", None),
        ("negative positive", "{0:happy,1:sad,2:calm}", "new, and drawn from train.seed"),
    ],
)
def test_a_head_that_is_kept_for_other_classes_is_named(stored, wanted, said, tmp_path):
    saved = transformers.BertConfig(vocab_size=20, id2label=dict(enumerate(stored.split())), **TINY)
    save_model(tmp_path, transformers.BertForSequenceClassification, saved)
    config = compose(["model=hf", f"model.path={tmp_path}", f"model.config.id2label={wanted}"])
    notes = PretrainedWeights(str(tmp_path), blueprint_of(config)).check()
    assert [said in note for note in notes] == [True] if said else notes == []
