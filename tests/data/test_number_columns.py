import json

import numpy as np
import pytest

import launcher
from launcher.cli.main import main
from launcher.data import open_validation


class Weighted(launcher.Objective):
    columns = ("advantage", "old")


class WeightedPairs(Weighted):
    rows_per_example = 2


ROWS = [
    {"input_ids": [1, 2, 3, 4, 5], "advantage": 0.5, "old": [0, -1.5, -2, -3, -4]},
    {"input_ids": [0, 6, 7], "attention_mask": [0, 1, 1], "advantage": -2, "old": [9, 0, -0.25]},
]
SETTINGS = {"objective": f"{__name__}.Weighted", "kind": "tokens", "seq_len": 4}
EXPECTED = {"advantage": [0.5, -2], "old": [[0, -1.5, -2, -3], [0, -0.25, 0, 0]]}


def own_rows():
    return [{name: np.asarray(value) for name, value in row.items()} for row in ROWS]


def columns_of(samples):
    assert {values.dtype for values in samples.columns.values()} == {np.dtype(np.float32)}
    return {name: values.tolist() for name, values in samples.columns.items()}


def test_columns_are_cut_and_padded_with_the_tokens(work):
    table = 'input_ids,advantage,before\n"[1,2,3,4,5]",0.5,"[0,-1.5,-2,-3,-4]"\n"[6,7]",-2,"[0,-0.25]"\n'
    for source in (
        {"path": work.write("r.jsonl", ROWS)},
        {"path": work.write("r.csv", table), "columns": {"old": "before"}},
        {"_target_": f"{__name__}.own_rows"},
    ):
        dataset = work.open(**source, **SETTINGS)
        assert columns_of(dataset.take(0, 2)) == EXPECTED
        assert not any("not used" in warning for warning in dataset.warnings)


def test_columns_follow_their_rows(work):
    path = work.write("r.jsonl", [ROWS[0], {"input_ids": [], "advantage": 7, "old": []}, ROWS[1]])
    assert columns_of(work.open(path, **SETTINGS).take(0, 2)) == EXPECTED
    last = {name: values[1:] for name, values in EXPECTED.items()}
    assert columns_of(work.open(path, long_rows="drop", **SETTINGS).take(0, 1)) == last
    validation = open_validation(work.config(path, validation_path=path, **SETTINGS), 256)
    assert columns_of(validation.take(2, 1)) == {"advantage": [0], "old": [[0] * 4]}
    pairs = work.write("p.jsonl", [{"chosen": ROWS[0], "rejected": ROWS[1]}])
    dataset = work.open(pairs, **SETTINGS | {"objective": f"{__name__}.WeightedPairs"})
    assert columns_of(dataset.take(0, 1)) == EXPECTED


def test_the_fingerprint_covers_the_columns_that_are_read(work):
    paths = [work.write("a.jsonl", ROWS), work.write("b.jsonl", [ROWS[0] | {"advantage": 1}, ROWS[1]])]
    assert len({work.open(path, **SETTINGS).fingerprint for path in paths}) == 2
    assert len({work.open(path, kind="tokens").fingerprint for path in paths}) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"advantage": None}, "line 2: 'advantage' holds null, which is not a number"),
        ({"advantage": "high"}, "'advantage' holds 'high'"),
        ({"advantage": [1, 2, 3]}, "'advantage' is a list here, and one number at r.jsonl, line 1"),
        ({"old": [1, 2]}, "'old' has 2 values and the row has 3 tokens"),
        ({"old": [[1], [2], [3]]}, "'old' holds [1]"),
        ({"old": [0, 1, float("nan")]}, "not finite"),
        ({"advantage": 1e39}, "not finite"),
    ],
)
def test_a_misshapen_column_is_refused(work, change, words):
    assert words in work.refusal(work.write("r.jsonl", [ROWS[0], ROWS[1] | change]), **SETTINGS)


def test_data_that_cannot_carry_the_columns_is_refused(work):
    path = work.write("r.jsonl", ROWS)
    np.save("t.npy", np.ones((4, 4), np.int32))
    mixture = [{"path": path}, {"path": work.write("m.jsonl", [ROWS[0] | {"old": 1}])}]
    assert "reads 'advantage', and there is no such column" in work.refusal(work.write("b.jsonl", [[1, 2]]), **SETTINGS)
    assert "data.pack=false" in work.refusal(path, pack=True, **SETTINGS)
    assert "use data=tokens" in work.refusal(path, **SETTINGS | {"kind": "chat"})
    assert "holds token ids alone" in work.refusal("t.npy", **SETTINGS)
    assert "data.mixture" in work.refusal(mixture=mixture, **SETTINGS)


def test_the_command_shows_the_columns(work, capfd):
    keys = [
        f"objective._target_={SETTINGS['objective']}",
        "data=tokens",
        f"data.path={work.write('r.jsonl', ROWS[1:])}",
    ]
    assert main(["data", *keys, "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["samples"][0]["columns"] == {"advantage": -2, "old": [0, -0.25]}
    assert main(["data", *keys]) == 0
    assert "\nadvantage: -2\nold: 0, -0.25\n" in capfd.readouterr().out
