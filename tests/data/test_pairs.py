import json

import numpy as np
import pytest

from launcher.cli.main import main
from launcher.data import open_validation
from tests.data.chats import PLAIN, assistant, user

DPO = {"objective": "dpo"}
PAIR = {"prompt": "When?", "chosen": " At nine.", "rejected": " No."}
ASKED, GOOD, BAD = [user("When?")], [assistant("At nine.")], [assistant("No.")]
ROWS = []


def own_rows():
    return ROWS


def numbered(count, first=0):
    return [{"chosen": [n, 1, 2], "rejected": {"input_ids": [n, 3]}} for n in range(first, first + count)]


def shown(dataset):
    """Each row of an epoch, as its prompt and what is scored."""
    samples = dataset.take(0, len(dataset))
    return [
        tuple(bytes(ids[:length][(labels[:length] >= 0) == scored].tolist()).decode() for scored in (False, True))
        for ids, labels, length in zip(samples.input_ids, samples.labels, samples.lengths, strict=True)
    ]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, {}),
        ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, {}),
        ({"prompt": "When?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, {}),
        ({"prompt": ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, {}),
        ({"prompt": "When?", "chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": json.dumps(ASKED), "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)}, {}),
        ({"question": "When?", "chosen": "At nine.", "rejected": "No."}, {"kind": "chat"}),
        ({"q": ASKED, "a": GOOD, "b": BAD}, {"columns": {"prompt": "q", "chosen": "a", "rejected": "b"}}),
        (
            {
                "conversations": [{"from": "human", "value": "When?"}],
                "chosen": {"from": "gpt", "value": "At nine."},
                "rejected": {"from": "gpt", "value": "No."},
            },
            {},
        ),
    ],
)
def test_every_shape_of_a_conversation_gives_the_same_pair(work, row, settings):
    dataset = work.open(work.write("p.jsonl", [row]), **DPO, **settings)
    prompt = "user: When?\nassistant: "
    assert (shown(dataset), dataset.warnings) == ([(prompt, "At nine.\n"), (prompt, "No.\n")], [])


def test_texts_are_joined_as_they_are(work):
    implicit = {"chosen": "When? At nine.", "rejected": "When? No."}
    table = work.write("p.csv", 'prompt,chosen,rejected\nWhen?," At nine."," No."\n')
    for path in (work.write("p.jsonl", [PAIR]), work.write("i.jsonl", [implicit]), table):
        assert shown(work.open(path, **DPO)) == [("When?", " At nine."), ("When?", " No.")]


def test_a_system_column_is_a_part_of_the_prompt(work):
    dataset = work.open(work.write("p.jsonl", [PAIR | {"system": "Be brief.", "id": 7}]), kind="chat", **DPO)
    assert shown(dataset)[1] == ("system: Be brief.\nuser: When?\nassistant: ", " No.\n")
    assert dataset.warnings == ["p.jsonl: the column 'id' is not used (1 row, first at p.jsonl, line 1)"]


def test_pairs_are_shuffled_and_mixed_whole(work):
    mixture = [{"path": work.write("a.jsonl", numbered(6))}, {"path": work.write("b.jsonl", numbered(6, 100))}]
    dataset = work.open(mixture=mixture, kind="tokens", shuffle=True, **DPO)
    samples = dataset.take(0, 12)
    firsts = samples.input_ids[0::2, 0].tolist()
    assert (len(dataset), samples.lengths.tolist()) == (12, [3, 2] * 12)
    assert firsts == samples.input_ids[1::2, 0].tolist()
    assert sorted(firsts) == [*range(6), *range(100, 106)] and firsts[0::2] != sorted(firsts[0::2])
    assert np.array_equal(dataset.take(5, 3).input_ids, samples.input_ids[10:16])


def test_both_rows_are_empty_past_the_end_of_a_validation_set(work):
    trained, held_out = work.write("a.jsonl", numbered(3)), work.write("b.jsonl", numbered(2, 2)[::-1])
    settings = {"kind": "tokens", "validation_path": held_out, **DPO}
    validation = open_validation(work.config(trained, **settings), 256, work.open(trained, **settings))
    assert validation.take(1, 2).lengths.tolist() == [3, 2, 0, 0]
    assert validation.warnings == [
        "b.jsonl: 2 of 4 validation answers also in the training data; the first is in pair 2"
    ]


def test_a_pair_is_truncated_or_dropped_as_a_whole(work):
    rows = [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a long prompt", "chosen": "b", "rejected": "c"},
        {"prompt": "d", "chosen": "same until x", "rejected": "same until y"},
        {"prompt": "e", "chosen": "same", "rejected": "same"},
        {"prompt": "f", "chosen": "g", "rejected": "a long answer"},
        {"prompt": "h", "chosen": "i", "rejected": ""},
    ]
    path = work.write("p.jsonl", rows)
    truncated = work.open(path, seq_len=4, **DPO)
    assert shown(truncated) == [("a", "b"), ("a", "c"), ("f", "g"), ("f", "a l")]
    assert truncated.notes[0] == "p.jsonl: 2 pairs, 10 tokens, 2 samples an epoch"
    for note in (
        "left out: both rows have the same tokens (1 row, first at p.jsonl, line 4)",
        "left out: 'rejected' has no token to score (1 row, first at p.jsonl, line 6)",
        "1 of 4 pairs truncated to data.seq_len=4",
        "2 of 4 pairs dropped, with nothing to compare once truncated",
    ):
        assert note in "\n".join(truncated.warnings)
    dropped = work.open(path, seq_len=4, long_rows="drop", **DPO)
    assert shown(dropped) == [("a", "b"), ("a", "c")]
    assert "3 of 4 pairs dropped as longer than data.seq_len=4" in dropped.warnings[-1]


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        (PAIR, {}, "objective=dpo"),
        (PAIR, {"kind": "chat"}, "objective=dpo"),
        (numbered(1)[0], {"kind": "tokens"}, "objective=dpo"),
        ({"text": "Plain."}, DPO, "'prompt', 'chosen' and 'rejected'"),
        ({"messages": ASKED + GOOD}, {"kind": "chat", **DPO}, "'prompt', 'chosen' and 'rejected'"),
        ({"input_ids": [1, 2]}, {"kind": "tokens", **DPO}, "'prompt', 'chosen' and 'rejected'"),
        ({"prompt": "a", "chosen": "b"}, DPO, "no column 'rejected'"),
        (PAIR | {"chosen": None}, DPO, "'chosen' is null"),
        (PAIR, {"kind": "tokens", **DPO}, "use data=text or data=chat"),
        (numbered(1)[0], DPO, "use data=tokens"),
        ({"chosen": [1, 2], "rejected": [1, 999]}, {"kind": "tokens", **DPO}, "line 1, 'rejected': token id 999"),
        ({"chosen": ASKED + GOOD, "rejected": BAD}, DPO, "the other only an answer"),
        ({"chosen": GOOD, "rejected": BAD}, DPO, "no column 'prompt'"),
        (PAIR, {"pack": True, **DPO}, "data.pack"),
        (PAIR, {"seq_len": 4, **DPO}, "data.seq_len: no pair"),
        (PAIR | {"rejected": PAIR["chosen"]}, DPO, "the same tokens"),
    ],
)
def test_rows_that_do_not_suit_the_objective_are_refused(work, row, settings, words):
    assert words in work.refusal(work.write("p.jsonl", [row]), **settings)


def test_data_without_pairs_is_refused(work):
    np.save("t.npy", np.ones((4, 4), np.int32))
    assert "the default text has none" in work.refusal(**DPO)
    assert "holds token ids alone" in work.refusal("t.npy", kind="tokens", **DPO)
    assert "'chosen' and 'rejected'" in work.refusal(work.write("t.txt", "Plain."), **DPO)
    assert "'chosen' and 'rejected'" in work.refusal(work.write("t.csv", "text,id\nPlain.,1\n"), **DPO)


def test_pairs_from_code_equal_those_from_a_file(work):
    own = {"_target_": f"{__name__}.own_rows", **DPO}
    for rows, kind in (([PAIR, PAIR | {"prompt": "Now?"}], "text"), (numbered(3), "tokens")):
        ROWS[:] = rows
        from_file = work.open(work.write("p.jsonl", rows), kind=kind, **DPO)
        assert shown(work.open(**own)) == shown(from_file)
    ROWS[:] = [PAIR]
    assert "[0]: has nothing to compare once truncated" in work.refusal(seq_len=4, **own)
    assert "objective=dpo" in work.refusal(_target_=own["_target_"])
    ROWS[:] = [PAIR | {"rejected": PAIR["chosen"]}]
    assert "[0]: has nothing to compare" in work.refusal(**own)


def test_the_command_shows_both_rows(work, marked_tokenizer, capfd):
    folder, tokenizer = marked_tokenizer
    path = work.write("p.jsonl", [{"prompt": ASKED, "chosen": GOOD, "rejected": BAD}] * 2)
    keys = [f"model.tokenizer={folder}", "model.config.vocab_size=300", "objective=dpo", f"data.path={path}"]
    keys += [f"data.chat_template={work.write('t.jinja', PLAIN)}", "--samples", "1"]
    assert main(["data", *keys, "--json"]) == 0
    document = json.loads(capfd.readouterr().out)
    learnt = [(sample["side"], sample["learnt"]) for sample in document["samples"]]
    assert (learnt, document["notes"]) == ([("chosen", ["At nine.<stop>"]), ("rejected", ["No.<stop>"])], [])
    assert document["stop_token_ids"] == [tokenizer.convert_tokens_to_ids("<stop>")]
    assert main(["data", *keys]) == 0
    assert "Pair 1, rejected: 27 tokens, 4 of them [[learnt]]" in capfd.readouterr().out
