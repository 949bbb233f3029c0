import random

import numpy as np
import pytest

from launcher.data import budget


def rows_of(work, lengths, **settings):
    path = work.write("d.jsonl", [{"input_ids": [1] * length} for length in lengths])
    return work.open(path, kind="tokens", seq_len=16, **settings)


@pytest.mark.parametrize(("tokens", "samples"), [(1, 1), (5, 1), (6, 2), (23, 3), (24, 4), (23 * 40 + 6, 122)])
def test_padding_and_what_is_truncated_do_not_count(work, tokens, samples):
    assert budget.samples_holding(rows_of(work, [5, 2, 30]), tokens, 16) == samples


def test_a_long_run_of_full_samples_is_exact(work, monkeypatch):
    monkeypatch.setattr(budget, "_MOST_SAMPLES", 64)
    assert budget.samples_holding(rows_of(work, [16] * 3), 16 * 10**11 + 1, 16) == 10**11 + 1


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_long_run_of_uneven_samples_is_near(work, monkeypatch, shuffle):
    monkeypatch.setattr(budget, "_MOST_SAMPLES", 2048)
    dataset = rows_of(work, sorted(random.Random(0).choices(range(2, 17), k=3000)), shuffle=shuffle)
    read = np.cumsum(dataset.take(0, 15000).lengths)
    assert read[budget.samples_holding(dataset, 100_000, 16) - 1] == pytest.approx(100_000, rel=0.05)
