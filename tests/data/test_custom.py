import sys

import numpy as np
import pytest
import torch

MODULE = """
import random
import numpy as np
import torch

class Counting(torch.utils.data.Dataset):
    def __init__(self, rows, length=3):
        self.rows, self.length = rows, length
    def __len__(self):
        return self.rows
    def __getitem__(self, index):
        return {"input_ids": torch.arange(index, index + self.length)}

class Noisy(Counting):
    def __getitem__(self, index):
        return [random.randrange(256), np.random.randint(256), *torch.randint(256, [2]).tolist()]

class Unseeded(Counting):
    def __getitem__(self, index):
        return np.random.default_rng().integers(256, size=16)

class Failing(Counting):
    def __getitem__(self, index):
        return [1, 2 // (2 - index)]

def sentences():
    return ["one", {"text": "two"}]

def stream():
    yield [1, 2]
"""


@pytest.fixture(autouse=True)
def module(work, monkeypatch):
    work.write("my_rows.py", MODULE)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    sys.modules.pop("my_rows", None)


def test_a_torch_dataset_in_the_current_folder_needs_no_tokenizer(work):
    settings = {"_target_": "my_rows.Counting", "args": {"rows": 2}, "tokenizer": None}
    assert work.rows(**settings) == [[0, 1, 2], [1, 2, 3]]
    assert work.rows(**settings, seq_len=2) == [[0, 1], [1, 2]]
    assert "of 2 rows checked, 2 truncated" in work.open(**settings, seq_len=2).warnings[0]


def test_text_rows_are_tokenised(work):
    assert work.texts(_target_="my_rows.sentences") == ["one", "two"]


def test_random_rows_agree_between_ranks_and_leave_the_generators_alone(work):
    streams = []
    for rank in range(2):
        torch.manual_seed(rank)
        state = torch.get_rng_state()
        streams.append(work.open(_target_="my_rows.Noisy", args={"rows": 2}, seq_len=4).take(0, 4).input_ids)
        assert torch.equal(state, torch.get_rng_state())
    assert np.array_equal(*streams)
    assert len(np.unique(streams[0], axis=0)) == 4


@pytest.mark.parametrize(
    ("target", "settings", "expected"),
    [
        ("my_rows.Gone", {}, "data._target_: AttributeError"),
        ("my_rows.Counting", {"args": {"row": 2}}, "unexpected keyword argument 'row'"),
        ("my_rows.Counting", {"args": {"rows": 0}}, "has no rows"),
        ("my_rows.Counting", {"args": {"rows": 255}}, "my_rows.Counting[254]: token id 256"),
        ("my_rows.Counting", {"args": {"rows": 2}, "pack": True}, "data.pack: needs every row's length"),
        ("my_rows.Failing", {"args": {"rows": 3}}, "my_rows.Failing[2]: ZeroDivisionError"),
        ("my_rows.Unseeded", {"args": {"rows": 2}}, "the ranks would not see the same batch"),
        ("my_rows.stream", {}, "give it __len__ and __getitem__"),
    ],
)
def test_a_dataset_that_cannot_work_is_refused(work, target, settings, expected):
    assert expected in work.refusal(_target_=target, **settings)
