"""What the rows say of the task, and images that a run on text would lose."""

import pytest
import transformers

from launcher.data import open_dataset, open_validation
from launcher.data.task import task_of
from launcher.errors import RequestError
from tests.data.chats import assistant, user
from tests.data.processors import encoded, notes, picture

CHAT = {"messages": [user("What?"), assistant("A.")]}
TAGGER = transformers.Qwen2Config(architectures=["Qwen2ForTokenClassification"])
BART = transformers.BartConfig(architectures=["BartForConditionalGeneration"])


def given(rows):
    return rows


def own(*rows):
    return {"_target_": f"{__name__}.given", "args": {"rows": list(rows)}}


@pytest.mark.parametrize(
    ("saved", "row", "task"),
    [
        (TAGGER, {"labels": [0, 2, -100, 1]}, "token_classification"),
        (BART, {"labels": [9, 8, 7, 6]}, "seq2seq_lm"),
        (BART, {"labels": [5, 6, 9, 8]}, "seq2seq_lm"),
        (TAGGER, {"labels": [5, 6, 9, 8]}, "causal_lm"),
        *[
            (saved, row, "causal_lm")
            for saved in (TAGGER, BART)
            for row in (
                {"labels": [-100, -100, 7, 8]},
                {"labels": [-100] * 4},
                {"labels": [0, 6, 7, 8]},
                {"labels": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]},
                {"labels": [0, 0, 0, 8], "completion_mask": [0, 0, 0, 1]},
            )
        ],
        (transformers.Qwen2Config(), {"labels": [0, 2, -100, 1]}, "causal_lm"),
        (transformers.BartConfig(is_decoder=True), {"labels": [9, 8, 7, 6]}, "causal_lm"),
    ],
)
def test_labels_that_are_not_the_tokens_are_those_of_the_checkpoints_task(work, saved, row, task):
    saved.save_pretrained("model")
    config = work.config(**own({"input_ids": [5, 6, 7, 8]} | row))
    config.model.path = "model"
    assert task_of(config) == task


@pytest.fixture
def seeing(work, processor_of):
    def run(path=None, task=None, held_out=False, **data):
        config = work.config(path, tokenizer=None, seq_len=200, **data)
        config.model.path, config.model.task = str(processor_of("idefics3")), task
        return (open_validation if held_out else open_dataset)(config, 400)

    return run


def test_a_mistyped_media_dir_is_refused(work, seeing):
    work.write("images/a.png", encoded(picture()))
    path = work.write("c.jsonl", [CHAT | {"image": "a.png"}])
    with pytest.raises(RequestError, match=r"data.media_dir: there is no folder imgaes"):
        seeing(path, kind="chat", media_dir="imgaes")
    assert seeing(path, kind="chat", media_dir="images").take(0, 1).inputs[0][0].has_images


@pytest.mark.parametrize(
    ("row", "task", "settings", "is_file"),
    [
        ({"text": "An owl"}, "image_text_to_text", {}, True),
        ({"text": "An owl"}, None, {}, True),
        ({"input_ids": [5, 6]}, None, {"kind": "tokens"}, True),
        ({"prompt": "What?", "chosen": "A", "rejected": "B"}, None, {"objective": "dpo"}, True),
        (CHAT, None, {"kind": "chat"}, False),
    ],
)
def test_images_are_left_out_only_on_request(work, seeing, row, task, settings, is_file):
    rows = [row | {"images": []}, row | {"Image": "a.png"}]
    settings = settings | ({"path": work.write("rows.jsonl", rows)} if is_file else own(*rows))
    # These come first, since what they leave in the cache must not spare a later run the check.
    for found in (seeing(task="causal_lm", **settings), seeing(task=task, columns={"images": None}, **settings)):
        assert len(found) == 2 and any("the column 'Image' is not used" in note for note in notes(found))
    with pytest.raises(RequestError, match=r"(line 2|\[1\]): it has an image in 'Image'.*\n.*data.columns.images=null"):
        seeing(task=task, **settings)


def test_images_in_a_named_column_a_mixture_and_a_validation_set_are_not_lost(work, seeing):
    with pytest.raises(RequestError, match="it has an image in 'photo'"):
        seeing(kind="chat", columns={"images": "photo"}, **own(CHAT | {"photo": "a.png"}))
    entry = {"path": work.write("rows.csv", "text,image\nAn owl,[]\nA bee,a.png\n")}
    with pytest.raises(RequestError, match=r"line 3: it has an image.*\n.*columns:{images:null} in its entry"):
        seeing(mixture=[entry])
    assert len(seeing(mixture=[entry | {"columns": {"images": None}}])) == 2
    with pytest.raises(RequestError, match="line 3: it has an image"):
        seeing(work.write("t.txt", "Owls"), validation_path="rows.csv", held_out=True)
    assert work.texts("rows.csv") == work.texts("rows.csv", columns={"images": None})
