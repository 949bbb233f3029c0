import json

import pytest

from launcher.cli.main import main
from launcher.data import open_dataset, open_validation


def numbered(count, first=0):
    return [{"input_ids": [number, 1]} for number in range(first, first + count)]


def both_parts(config):
    """The first token of each sample: of two epochs of training, and of the validation set with its filling."""
    training, validation = open_dataset(config, 256), open_validation(config, 256)
    held_out = validation.take(0, len(validation) + 3)
    assert held_out.lengths.tolist() == [2] * len(validation) + [0] * 3
    return training.take(0, 2 * len(training)).input_ids[:, 0].tolist(), held_out.input_ids[:-3, 0].tolist()


@pytest.mark.parametrize(("rows", "fraction", "held"), [(2, 0.01, 1), (100, 0.07, 7), (101, 0.1, 11), (30, 0.9, 27)])
def test_the_parts_share_nothing_and_leave_nothing_out(work, rows, fraction, held):
    config = work.config(work.write("d.jsonl", numbered(rows)), kind="tokens", validation_fraction=fraction)
    trained, held_out = both_parts(config)
    assert len(set(held_out)) == held
    assert trained == 2 * [number for number in range(rows) if number not in held_out]


def test_the_set_is_spread_over_the_file_and_is_the_same_for_every_seed(work):
    path = work.write("d.jsonl", numbered(200))
    configs = (work.config(path, kind="tokens", validation_fraction=0.1, shuffle=True, seed=seed) for seed in (0, 1))
    (trained, held_out), (other_order, other_set) = map(both_parts, configs)
    assert held_out == other_set and trained != other_order and not set(other_order) & set(held_out)
    assert [number // 10 for number in held_out] == list(range(20))
    assert {number % 2 for number in held_out} == {0, 1}


def test_each_source_of_a_mixture_gives_its_share(work):
    mixture = [
        {"path": work.write("a.jsonl", numbered(10)), "weight": 1},
        {"path": work.write("b.jsonl", numbered(35, 100)), "weight": 2},
        {"path": work.write("c.jsonl", numbered(15, 200)), "weight": 9},
    ]
    trained, held_out = both_parts(work.config(kind="tokens", mixture=mixture, validation_fraction=0.2))
    assert sorted(number // 100 for number in set(held_out)) == [0] * 2 + [1] * 7 + [2] * 3
    assert not set(trained) & set(held_out)


def test_another_fraction_is_other_data(work):
    path = work.write("d.jsonl", numbered(20))
    assert len({work.open(path, kind="tokens", validation_fraction=share).fingerprint for share in (0, 0.1, 0.2)}) == 3


def test_a_fraction_that_leaves_nothing_is_refused(work):
    said = work.refusal(work.write("d.jsonl", numbered(3)), kind="tokens", validation_fraction=0.7)
    assert "data.validation_fraction: 0.7 of the 3 samples of d.jsonl leaves none to train on" in said


def test_launch_data_counts_both_parts_and_names_the_unused_split(work, capsys):
    words = ["data", "--json", "data=tokens", f"data.path={work.write('d.jsonl', numbered(20))}"]
    assert main([*words, "data.validation_fraction=0.25", "data.validation_split=test"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["sources"][0]["rows"], shown["sources"][0]["samples"], shown["validation"]["samples"]) == (20, 15, 5)
    assert shown["notes"] == ["d.jsonl: data.validation_split is not used, since there is no data.validation_path"]
