import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from launcher.config import compose
from launcher.data import open_dataset, open_validation
from launcher.errors import RequestError

ROWS = [
    {"label": 1, "user": 2**64 - 1, "tags": [3, 4], "price": 2.5, "seen": ["a", "b"]},
    {"label": 0, "user": 7, "tags": [], "price": 1.0, "seen": ["b"]},
]


def config_for(path, *more):
    return compose(["data=slots", f"data.path={path}", "data.shuffle=false", *more])


def rows_of(dataset):
    taken = dataset.take(0, len(dataset)).inputs
    return [{name: one.tolist() for name, one in row.items()} for (row,) in taken]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_json_lines_and_parquet_give_the_same_rows(tmp_path):
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    columns["user"] = pyarrow.array(columns["user"], pyarrow.uint64())
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    paths = written(tmp_path / "rows.jsonl", ROWS), tmp_path / "rows.parquet"
    lines, table = (open_dataset(config_for(path, "data.slots.dense=[price]"), 0) for path in paths)
    first, second = rows_of(lines)
    a, b = first.pop("seen")
    assert first == {"labels": 1.0, "user": [-1], "tags": [3, 4], "price": 2.5}
    assert second == {"labels": 0.0, "user": [7], "tags": [0, 0], "price": 1.0, "seen": [b, 0]}
    assert a != b and abs(a) > 2**32
    assert rows_of(table) == rows_of(lines) and table.fingerprint == lines.fingerprint


def test_criteo(tmp_path):
    lines = ["1\t" + "\t".join(["5", ""] + ["-1"] * 11 + ["68fd1e64"] * 25 + [""]), "0" + "\t2" * 13 + "\tabc" * 26]
    (tmp_path / "day_0.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    dataset = open_dataset(config_for(tmp_path / "day_0.gz", "data.slots.buckets=1000000"), 0)
    first, second = rows_of(dataset)
    assert first.pop("labels") == 1 and first.pop("dense") == [5, 0] + [-1] * 11 and first.pop("C26") == [0]
    ids = np.ravel([first[f"C{number}"] for number in range(1, 26)])
    assert len(set(ids)) == 25 and ids.min() > 0 and ids.max() < 1_000_000 and second["C26"] != [0]
    assert [warning.partition(": ")[2] for warning in dataset.warnings] == ["1 empty number read as 0"]


def test_late_slots_long_lists_and_a_validation_file(tmp_path):
    rows = [{"clicked": 0, "a": 1}, {"clicked": 1, "a": 2, "b": [5, 6, 0, 8]}]
    more = ["data.column=clicked", "data.seq_len=3", "data.slots.padding=9", "data.learn=all"]
    held_out = written(tmp_path / "other.jsonl", rows[1:])
    config = config_for(written(tmp_path / "rows.jsonl", rows), *more, f"data.validation_path={held_out}")
    dataset = open_dataset(config, 0)
    assert [row["b"] for row in rows_of(dataset)] == [[9, 9, 9], [5, 6, 0]]
    notes = [warning.partition(": ")[2] for warning in dataset.warnings]
    assert notes == ["1 list of ids truncated to data.seq_len=3", "data.learn is not used"]
    assert rows_of(open_validation(config, 0, dataset)) == rows_of(dataset)[1:]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"label": 1, "x": 0.5}', r"line 1(.|\n)*x holds 0.5(.|\n)*data.slots.dense=\[x\]"),
        ("a.jsonl", '{"label": 1, "x": 18446744073709551616}', "no 64-bit id"),
        ("a.jsonl", '{"x": 1}', "no label among"),
        ("a.jsonl", '{"label": "yes", "x": 1}', "no finite number"),
        ("a.jsonl", '{"label": 1, "x": [0, 1]}\n{"label": 1, "x": [1]}', "x holds the id 0"),
        ("a.jsonl", '{"label": 1, "x": 1}\n{"label": [1, 0], "x": 1}', r"line 2(.|\n)*unlike the rows before"),
        ("a.jsonl", "", "no rows"),
        ("a.tsv", "1\t2\tab", "criteo_numbers"),
        ("a.tsv", "label" + "\tx" * 14, "give no header"),
        ("a.tsv", "1" + "\t1" * 15 + "\n1" + "\t1" * 14, r"line 2(.|\n)*15 cells"),
        ("a.csv", "label,x\n1,2", "does not read .csv"),
    ],
)
def test_bad_rows_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RequestError, match=message):
        open_dataset(config_for(tmp_path / name), 0)
