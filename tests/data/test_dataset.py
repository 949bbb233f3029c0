import numpy as np
import pytest

from launcher.config import compose, freeze, thaw
from launcher.data import open_dataset, open_validation


def numbered(count, first=0):
    return [{"input_ids": [first + number, 1]} for number in range(count)]


def ids_of(dataset, start, count):
    return dataset.take(start, count).input_ids[:, 0].tolist()


def test_the_default_is_english_that_needs_no_file(work):
    text = b"".join(map(bytes, work.rows(seq_len=4096))).decode()
    assert len(text) > 300_000
    assert 'The "assert" statement' in text


def test_a_row_is_one_sample_padded_on_the_right(work):
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, 9, 7]}, {"input_ids": [1, 2]}, {"input_ids": [1, 2, 3, 4, 5]}]
    samples = work.open(work.write("t.jsonl", rows), kind="tokens", seq_len=4).take(0, 3)
    assert samples.input_ids.tolist() == [[5, 6, 7, 0], [1, 2, 0, 0], [1, 2, 3, 4]]
    assert samples.labels.tolist() == [[-100, 9, 7, -100], [1, 2, -100, -100], [1, 2, 3, 4]]
    assert samples.lengths.tolist() == [3, 2, 4]
    assert samples.positions is None
    assert samples.input_ids.dtype == samples.labels.dtype == samples.lengths.dtype == np.int64


def test_data_smaller_than_a_batch_wraps_into_the_next_epoch(work):
    dataset = work.open(work.write("t.jsonl", numbered(3)), kind="tokens")
    assert ids_of(dataset, 2, 8) == [2, 0, 1, 2, 0, 1, 2, 0]


def test_a_shuffled_stream_is_the_same_however_it_is_sliced(work):
    dataset = work.open(work.write("t.jsonl", numbered(7)), kind="tokens", shuffle=True)
    stream = ids_of(dataset, 0, 24)
    assert stream[:7] != stream[7:14]
    assert sorted(stream[:7]) == sorted(stream[7:14]) == list(range(7))
    for size in (1, 3, 8):
        assert [id_ for start in range(0, 24, size) for id_ in ids_of(dataset, start, size)] == stream
    assert ids_of(work.open("t.jsonl", kind="tokens", shuffle=True, seed=1), 0, 24) != stream


def test_a_far_place_is_reached_without_replaying(work):
    dataset = work.open(work.write("t.jsonl", numbered(7)), kind="tokens", shuffle=True)
    assert sorted(ids_of(dataset, 7 * 10**15, 7)) == list(range(7))


def test_the_fingerprint_follows_the_stream_and_not_the_file(work):
    def fingerprint(name, rows, **settings):
        return work.open(work.write(name, rows), **{"kind": "tokens", "shuffle": True} | settings).fingerprint

    base = fingerprint("a.jsonl", numbered(5))
    assert fingerprint("moved/b.jsonl", numbered(5)) == base
    others = [
        fingerprint("a.jsonl", numbered(5, first=1)),
        fingerprint("a.jsonl", [row | {"labels": [-100, 2]} for row in numbered(5)]),
        *(fingerprint("a.jsonl", numbered(5), **{key: 9}) for key in ("seed", "seq_len")),
        fingerprint("a.jsonl", numbered(5), pack=True),
        fingerprint("a.jsonl", numbered(5), shuffle=False),
    ]
    assert len({base, *others}) == 7


def test_a_mixture_from_the_command_line_survives_freezing(work):
    work.write("t.jsonl", numbered(5))
    work.write("notes.txt", "zz")
    mixture = "data.mixture=[{path:t.jsonl,kind:tokens,weight:3},{path:notes.txt},{path:off.txt,weight:0}]"
    freeze(compose([mixture, "data.shuffle=false", "data.cache_dir=.cache"]), "config.yaml")
    dataset = open_dataset(thaw("config.yaml"), 256)
    z = ord("z")
    assert ids_of(dataset, 0, 12) == [0, 1, z, 2, 3, 4, z, 0, 1, 2, z, 3]
    assert ids_of(dataset, 5, 3) == [4, z, 0]


def test_every_fault_of_a_mixture_is_reported_together(work):
    work.write("a.txt", "fine")
    parts = [{"path": "a.txt", "wieght": 2}, {"path": "b.txt"}, {"path": "a.txt", "weight": -1, "kind": "txt"}, {}]
    message = work.refusal(mixture=parts)
    for expected in ("did you mean weight?", "[1].path: no file matches b.txt", "[2].weight", "[2].kind", "[3].path"):
        assert expected in message
    assert "every weight is 0" in work.refusal(mixture=[{"path": "a.txt", "weight": 0}])
    assert "data.path and data.mixture" in work.refusal("a.txt", mixture=[{"path": "a.txt"}])


@pytest.mark.parametrize("batch", [1, 2, 3, 8])
def test_validation_counts_each_sample_once_whatever_the_batch(work, batch):
    config = work.config(kind="tokens", shuffle=True, validation_path=work.write("v.jsonl", numbered(5, first=10)))
    dataset = open_validation(config, 256)
    batches = [dataset.take(start, batch) for start in range(0, len(dataset), batch)]
    labels = np.concatenate([samples.labels for samples in batches])
    assert labels[labels != -100].tolist() == [10, 1, 11, 1, 12, 1, 13, 1, 14, 1]
    assert sum(samples.lengths.sum() for samples in batches) == 10


def test_there_is_no_validation_unless_named(work):
    assert open_validation(work.config(), 256) is None
