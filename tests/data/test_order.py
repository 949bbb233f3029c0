import numpy as np
import pytest

from launcher.data import order


def epoch(size, number=0, seed="0"):
    return order.shuffled(np.arange(size), np.full(size, number), size, seed)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 65, 1000, 4097])
def test_an_epoch_visits_every_sample_once(size):
    assert sorted(epoch(size)) == list(range(size))


def test_each_epoch_and_each_seed_has_an_order_of_its_own():
    orders = {tuple(epoch(50, number, seed)) for number in range(4) for seed in "0123"}
    assert len(orders) == 16


def test_the_order_never_changes():
    """Runs in progress resume by index, so another order would skip and repeat their samples."""
    assert epoch(10).tolist() == [0, 6, 7, 5, 9, 4, 2, 8, 1, 3]


def test_a_sample_is_equally_likely_anywhere():
    size, epochs = 5, 5000
    shuffled = order.shuffled(np.tile(np.arange(size), epochs), np.arange(epochs).repeat(size), size, "0")
    for place in shuffled.reshape(epochs, size).T:
        assert np.abs(np.bincount(place) - epochs / size).max() < 4 * np.sqrt(epochs * 0.2 * 0.8)


def test_neighbours_part():
    shuffled = epoch(100_000)
    assert abs(np.corrcoef(shuffled[:-1], shuffled[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(shuffled, np.arange(100_000))[0, 1]) < 0.02


@pytest.mark.parametrize("weights", [[1], [3, 1], [0.1, 0.7, 0.2], [1, 1, 1, 1, 1], [1000, 1]])
def test_a_mixture_keeps_its_shares_at_every_moment_and_skips_nothing(weights):
    sources, places = order.blend(np.arange(3000), weights)
    for number, weight in enumerate(weights):
        taken = sources == number
        assert places[taken].tolist() == list(range(taken.sum()))
        assert np.abs(taken.cumsum() - np.arange(1, 3001) * weight / sum(weights)).max() < 2
