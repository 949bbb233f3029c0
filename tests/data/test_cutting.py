import random

import numpy as np
import pytest

from launcher.data import arrays


def test_a_note_shorter_than_a_sample_trains(work):
    samples = work.open(work.write("n.txt", "hi"), seq_len=5).take(0, 2)
    assert samples.labels.tolist() == [[104, 105, 10, -100, -100]] * 2


def test_a_long_document_goes_on_in_the_next_sample_and_meets_no_other(work):
    work.write("d.jsonl", [{"text": "abcdefghij"}, {"text": "kl"}, {"text": "mnopq"}])
    assert work.texts("d.jsonl", seq_len=4) == ["abcd", "efgh", "ij", "kl", "mnop"]


def test_a_document_of_one_token_is_not_joined_to_the_one_before(work):
    work.write("d.jsonl", [{"text": text} for text in ("w", "abc", "x", "y", "de", "z")])
    assert work.texts("d.jsonl", seq_len=8) == ["abc", "de"]


def test_packed_text_fills_every_sample(work):
    work.write("d.jsonl", [{"text": "abcdef"}, {"text": "g"}, {"text": "hij"}])
    assert work.texts("d.jsonl", seq_len=4, pack=True) == ["abcd", "efgh", "ij"]
    samples = work.open("d.jsonl", seq_len=4, pack=True).take(0, 3)
    assert samples.positions.tolist() == [[0, 1, 2, 3], [0, 1, 0, 0], [0, 1, 0, 1]]
    assert (samples.labels != -100).astype(int).tolist() == [[0, 1, 1, 1], [0, 1, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize("seed", range(4))
def test_packing_keeps_each_row_whole_with_the_same_targets(work, seed, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 7)
    draw = random.Random(seed)
    rows = [[draw.randrange(1, 256) for _ in range(draw.randint(1, 20))] for _ in range(60)]
    rows = [{"input_ids": ids, "labels": [draw.choice([id_, -100]) for id_ in ids]} for ids in rows]
    dataset = work.open(work.write("t.jsonl", rows), kind="tokens", seq_len=16, pack=True)
    samples = dataset.take(0, len(dataset))
    found = []
    for number, length in enumerate(samples.lengths):
        starts = np.flatnonzero(samples.positions[number, :length] == 0)[1:]
        pieces = [np.split(array[number, :length], starts) for array in (samples.input_ids, samples.labels)]
        found += [(ids.tolist(), labels.tolist()) for ids, labels in zip(*pieces, strict=True)]
        assert samples.positions[number, length:].tolist() == list(range(16 - length))
        assert len(found) == 60 or length + len(rows[len(found)]["input_ids"]) > 16
    assert found == [(row["input_ids"][:16], [-100, *row["labels"][1:16]]) for row in rows]


def test_truncated_and_idle_rows_are_counted_aloud_also_from_the_cache(work):
    rows = [
        {"input_ids": [1, 2, 3]},
        {"input_ids": [1, 2, 3, 4, 5, 6]},
        {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, -100, -100, 5]},
        {"input_ids": [1, 2], "labels": [1, -100]},
        {"input_ids": [7]},
        {"input_ids": []},
    ]
    work.write("t.jsonl", rows)
    for _ in range(2):
        assert work.open("t.jsonl", kind="tokens", seq_len=4).notes == [
            "t.jsonl: 5 rows, 14 tokens, 5 samples an epoch",
            "t.jsonl: 2 of 5 rows truncated to data.seq_len=4, losing 3 tokens; the longest has 6",
            "t.jsonl: 3 of 5 rows with nothing to learn from (1 through truncation)",
            "t.jsonl: 1 empty row skipped, with nothing to learn from",
        ]
    assert "97% of the samples is padding" in work.open("t.jsonl", kind="tokens", seq_len=128).notes[-1]


def test_data_with_nothing_to_learn_from_is_refused(work):
    work.write("late.jsonl", [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}])
    assert work.refusal("late.jsonl", kind="tokens", seq_len=2).startswith("data.seq_len: no row of late.jsonl")
    work.write("none.jsonl", [{"input_ids": [1, 2], "labels": [-100, -100]}])
    assert "none.jsonl: no row has a token" in work.refusal("none.jsonl", kind="tokens")
    for name, content in [("e.txt", " \n\n"), ("e.jsonl", ""), ("e.json", "[]"), ("e.csv", "text\n")]:
        assert f"{name}: there is nothing in it" in work.refusal(work.write(name, content))


@pytest.mark.parametrize("pack", [False, True])
def test_long_rows_can_be_dropped(work, pack):
    settings = {"kind": "tokens", "seq_len": 4, "pack": pack}
    work.write("t.jsonl", [[1, 2], [1, 2, 3, 4, 5], [3, 4], [1, 2, 3, 4]])
    dataset = work.open("t.jsonl", long_rows="drop", **settings)
    assert dataset.warnings == ["t.jsonl: 1 of 4 rows dropped as longer than data.seq_len=4; the longest has 5"]
    assert (
        dataset.fingerprint == work.open(work.write("s.jsonl", [[1, 2], [3, 4], [1, 2, 3, 4]]), **settings).fingerprint
    )
    assert "leaves none" in work.refusal(work.write("t.jsonl", [[1, 2, 3, 4, 5]]), long_rows="drop", **settings)
