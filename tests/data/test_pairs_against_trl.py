"""The tokens and masks of preference pairs, against those that trl's own trainers make."""

from types import SimpleNamespace

import pytest
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOTrainer, RewardTrainer

from launcher.config.schema.data import SourceConfig
from launcher.config.schema.model import ModelConfig
from launcher.data.preferences import PairEncoder
from launcher.data.rows import Row
from launcher.data.tokenizer import Tokenizer
from tests.data.chats import assistant, user
from tests.data.test_trl_templates import NAMES, every, tokenizer_of

ASKED = [user("Where to?"), assistant("To Brill."), user("When?")]
GOOD, BAD = [assistant("At nine.")], [assistant("At no time."), user("Why?"), assistant("Fog.")]
TEXTS = [
    {"prompt": "the quick", "chosen": " brown fox", "rejected": " dog</s>"},
    {"prompt": "the qu", "chosen": "ick fox", "rejected": "x"},
    {"prompt": "the ", "chosen": "lazy dog", "rejected": "fox"},
    {"chosen": "the quick brown fox", "rejected": "the quick lazy dog"},
    {"chosen": "the quick brown", "rejected": "the quick brown fox"},
    {"chosen": "the ", "rejected": "the fox"},
    {"chosen": "fox", "rejected": "dog"},
]


def ours(loaded, row):
    tokenizer = Tokenizer(ModelConfig(tokenizer="made up"))
    tokenizer.loaded = loaded
    rows = PairEncoder(tokenizer, SourceConfig(), len(loaded)).encode([Row("row", row)])
    return [(each.input_ids.tolist(), each.labels.tolist()) for each in rows]


def prepared(trainer, loaded, row):
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    rows = Dataset.from_list([row]).to_iterable_dataset()
    return next(iter(trainer._prepare_dataset(SimpleNamespace(_tokenizer=loaded), rows, loaded, settings, "train")))


def check(loaded, row):
    found, dpo = ours(loaded, row), prepared(DPOTrainer, loaded, row)
    prompt, answers = dpo["prompt_ids"], (dpo["chosen_ids"], dpo["rejected_ids"])
    assert found == [(prompt + answer, [-100] * len(prompt) + answer) for answer in answers]
    reward = prepared(RewardTrainer, loaded, row)
    assert [ids for ids, _ in found] == [reward["chosen_ids"], reward["rejected_ids"]]


@pytest.fixture(scope="module", autouse=True)
def _logging_of_trl():
    from accelerate import PartialState

    PartialState(cpu=True)
    yield
    PartialState._reset_state()


@every(NAMES)
def test_turns_have_the_tokens_and_masks_of_trl(name):
    loaded = tokenizer_of(name)

    def shaped(turns):
        """The templates of some image-text models read nothing but a list of parts."""
        if reads_text:
            return turns
        return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]

    try:
        reads_text = "When?" in loaded.apply_chat_template(ASKED, tokenize=False)
    except Exception:
        reads_text = False
    check(loaded, {"prompt": shaped(ASKED), "chosen": shaped(GOOD), "rejected": shaped(BAD)})
    check(loaded, {"chosen": shaped(ASKED + GOOD), "rejected": shaped(ASKED + BAD[:1])})


@pytest.mark.parametrize("row", TEXTS)
def test_texts_have_the_tokens_and_masks_of_trl(small_tokenizer, row):
    check(AutoTokenizer.from_pretrained(small_tokenizer), row)
