import pytest
import torch

from launcher.plugins.table.cuts import ADMITTED
from launcher.plugins.table.directory import IdDirectory
from launcher.plugins.table.settings import TableSettings


def directory_of(rows, seed=0, **settings):
    directory = IdDirectory(range(rows), rows, TableSettings("sgd", False, **settings), seed, torch.device("cpu"))
    return directory, directory.buffers


def show(directory, ids, times=1):
    ids = torch.as_tensor(ids)
    directory.count(ids, torch.ones(len(ids)) * torch.as_tensor(times), torch.zeros(len(ids)))
    return directory.turned_away.item()


def admitted(buffers):
    return set(buffers["ids"][buffers["status"] == ADMITTED].tolist())


def test_each_sighting_admits_with_the_probability():
    ids, found = torch.arange(20_000), {}
    for case, (seed, times, steps) in {
        "once": (0, 1, 1),
        "seed": (1, 1, 1),
        "at once": (0, 3, 1),
        "apart": (0, 1, 3),
    }.items():
        directory, buffers = directory_of(200_000, seed, admit_probability=0.2)
        assert sum(show(directory, ids, times) for _ in range(steps)) == 0
        found[case] = admitted(buffers)
        assert len(found[case]) / len(ids) == pytest.approx(1 - 0.8 ** (times * steps), abs=0.012)
    assert len(found["once"] & found["seed"]) / len(ids) == pytest.approx(0.04, abs=0.006)


def test_a_full_bucket_prefers_frequent_ids_and_never_drops_an_admitted_one():
    directory, buffers = directory_of(16, admit_after=3)
    assert show(directory, range(20), [1] * 10 + [3] * 10) == 4
    assert admitted(buffers) == set(range(10, 20))
    assert set(buffers["ids"].tolist()) == {*range(6), *range(10, 20)}
    # The id that has come again keeps its row, and the other five that wait give way.
    assert show(directory, [0, *range(100, 107)], 2) == 2
    assert admitted(buffers) == {0, *range(10, 20)}
    assert set(buffers["ids"].tolist()) == {0, *range(10, 20), *range(100, 105)}


def test_a_half_full_table_turns_few_ids_away_even_if_they_share_their_low_bits():
    directory, _ = directory_of(100_003)
    assert show(directory, torch.arange(50_000) << 32) < 100
