import random

import pytest
from transformers import AutoTokenizer, GPT2Config

from launcher.data import open_dataset, readers


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [1, 256]}, "token id 256 in 'input_ids' is outside the model's vocabulary of 256"),
        ({"input_ids": [1, -100]}, "token id -100 in 'input_ids'"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "token id -1 in 'labels'"),
        ({"input_ids": [1, 10**30]}, "'input_ids' holds 1000000000000000000000000000000"),
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' has 1 values and 'input_ids' has 2"),
        ({"input_ids": [1, 2.5]}, "'input_ids' holds 2.5, which is not an integer"),
        ({"input_ids": [1, True]}, "'input_ids' holds True"),
        ({"input_ids": [1, "2"]}, "'input_ids' holds '2'"),
        ({"input_ids": [[1, 2]]}, "'input_ids' holds [1, 2]"),
        ({"input_ids": None}, "'input_ids' is null, not a list"),
        ({"input_ids": "1 2"}, "'input_ids' is the text '1 2', not a list"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "'attention_mask' is not one run"),
    ],
)
def test_a_bad_token_row_is_named(work, row, expected):
    work.write("t.jsonl", [{"input_ids": [1, 255]}, row])
    assert f"t.jsonl, line 2: {expected}" in work.refusal("t.jsonl", kind="tokens")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", [[1, 2, 70000], [4, 5]]),
        ("t.jsonl", [{"Input_IDs": [1.0, 2.0, 70000.0], "labels": None}, {"input_ids": [4, 5]}]),
        ("t.jsonl", [{"input_ids": [1, 2, 70000]}, {"input_ids": [9, 4, 5, 9], "attention_mask": [0, 1, 1, 0]}]),
        ("t.json", "[[1, 2, 70000], [4, 5]]"),
        ("t.csv", "input_ids;labels\n[1, 2, 70000];\n[4, 5];[4, 5]\n"),
    ],
)
def test_token_rows_in_other_forms_need_no_tokenizer(work, name, content):
    rows = work.rows(work.write(name, content), kind="tokens", tokenizer=None, vocab_size=70001)
    assert rows == [[1, 2, 70000], [4, 5]]


def test_a_document_gets_the_marks_of_its_tokenizer_once(work, small_tokenizer):
    the_fox = AutoTokenizer.from_pretrained(small_tokenizer).encode("the fox")
    work.write("d.jsonl", [{"text": "the fox"}, {"text": " "}, {"text": "the fox</s>"}])
    assert the_fox[0] == 0
    assert work.rows("d.jsonl", tokenizer=small_tokenizer) == [[*the_fox, 1]] * 2


@pytest.mark.parametrize("gaps", [[" ", "\n", "\n\n", "  ", ".\n  "], [" "]])
@pytest.mark.parametrize("real", [False, True])
def test_a_text_read_in_stretches_has_the_tokens_of_the_whole(work, small_tokenizer, monkeypatch, gaps, real):
    monkeypatch.setattr(readers, "_STRETCH", 200)
    draw = random.Random(0)
    words = ["the", "quick", "brown", "fox", "jumps", "(over)", "12345"]
    text = "".join(draw.choice(words) + draw.choice(gaps) for _ in range(2000)) + "end\n"
    name = "HuggingFaceTB/SmolLM2-135M-Instruct" if real else small_tokenizer
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = work.rows(work.write("d.txt", text), tokenizer=name, vocab_size=49152, seq_len=20_000)
    assert rows == [[*tokenizer.encode(text), tokenizer.eos_token_id]]
    assert rows == work.rows(work.write("d.jsonl", [{"text": text}]), tokenizer=name, vocab_size=49152, seq_len=20_000)


def test_the_tokenizer_is_the_models_unless_named(work, small_tokenizer):
    config = work.config(work.write("d.txt", "the"), tokenizer=None)
    config.model.path = small_tokenizer
    assert open_dataset(config, 256).take(0, 1).input_ids[0, 0] == 0
    config.model.tokenizer = "bytes"
    assert open_dataset(config, 256).take(0, 1).input_ids[0, 0] == ord("t")


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_a_folder_with_a_model_alone_has_no_tokenizer(work, kind):
    GPT2Config().save_pretrained("model")
    assert work.refusal(work.write("d.txt", "hello"), kind=kind, tokenizer="model").startswith("model.tokenizer")


def test_a_tokenizer_too_large_for_the_model_is_refused_also_after_caching(work):
    work.open(work.write("d.txt", "café"))
    assert "gives token id 195, outside the vocabulary of 128" in work.refusal("d.txt", vocab_size=128)


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_says_which_tokens_are_learnt(work, mask):
    rows = [
        {"input_ids": [1, 2, 3, 4], mask: [0, 0, 1, 1]},
        {"input_ids": [0, 1, 2, 3, 4], "labels": [0, 1, 2, 9, -100], mask: [True, False, False, True, True]},
    ]
    rows[1]["attention_mask"] = [0, 1, 1, 1, 1]
    dataset = work.open(work.write("t.jsonl", rows), kind="tokens", seq_len=4)
    assert dataset.take(0, 2).labels.tolist() == [[-100, -100, 3, 4], [-100, -100, 9, -100]]
    assert dataset.warnings == []
    work.write("t.jsonl", [{"input_ids": [1, 2], mask: [0, 2]}])
    assert f"'{mask}' holds other values than 0 and 1" in work.refusal("t.jsonl", kind="tokens")


def test_a_key_for_chats_is_named_as_unused_on_text(work):
    (warning,) = work.open(work.write("d.txt", "words"), learn="last").warnings
    assert warning == "d.txt: data.learn is not used, since it is for data=chat"
