"""`data.packing=best_fit`, against trl's packing."""

import json

import datasets
import numpy as np
from trl import pack_dataset

SEQ_LEN = 64


def _write_rows(work, count):
    """Each row repeats a token of its own, and one in twelve is too long."""
    lengths = np.random.default_rng(0).integers(2, 70, count).tolist()
    rows = [{"input_ids": [number + 1] * length} for number, length in enumerate(lengths)]
    return rows, work.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def test_it_fills_its_samples_as_trl_does_and_loses_no_row(work):
    rows, path = _write_rows(work, 200)
    settings = {"kind": "tokens", "seq_len": SEQ_LEN, "pack": True}
    ours, in_order = work.open(path, packing="best_fit", **settings), work.open(path, **settings)
    theirs = pack_dataset(datasets.Dataset.from_list(rows), SEQ_LEN, strategy="bfd")
    samples = ours.take(0, len(ours))
    assert sorted(samples.lengths.tolist()) == sorted(map(len, theirs["input_ids"]))
    assert len(ours) < 0.85 * len(in_order)
    assert np.bincount(samples.input_ids.flatten())[1:].tolist() == [
        min(SEQ_LEN, len(row["input_ids"])) for row in rows
    ]
    assert ours.warnings == in_order.warnings != []
    assert ours.fingerprint != in_order.fingerprint


def test_it_is_named_as_unused_without_packing(work):
    _, path = _write_rows(work, 5)
    warnings = work.open(path, kind="tokens", seq_len=128, packing="best_fit").warnings
    assert len(warnings) == 1 and "data.packing is not used" in warnings[0]
