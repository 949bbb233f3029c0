"""Packed rows made by hand, and the plain loop on each of their documents alone."""

import random
from functools import cache, partial

import numpy as np
import torch

from launcher.data import Samples
from tests.parity.harness import (
    CLIP,
    LR,
    MOMENTUM,
    STEPS,
    TOLERANCE,
    assert_same_steps,
    model_folder,
    on_ranks,
    parity_config,
    pieces,
)
from tests.parity.models import VOCAB
from tests.parity.reference import train_plainly

SEQ_LEN = 29
# The documents of each row: full rows and short ones, single tokens, and one document across all the ranks of a ring.
LENGTHS = [[9, 1, 12, 7], [29], [3, 4], [2, 16, 5], [1, 1, 20], [5], [14, 15], [6, 6, 6, 6]]


def documents(step, row):
    chance = random.Random(f"{step} {row}")
    made = []
    for length in LENGTHS[(step * 3 + row) % len(LENGTHS)]:
        ids, prompt = [chance.randrange(VOCAB) for _ in range(length)], chance.randint(1, 1 + length // 2)
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made


def samples_of(rows):
    arrays = {"input_ids": [], "labels": [], "lengths": [], "positions": []}
    for row in rows:
        length = sum(len(document["input_ids"]) for document in row)
        padded = [*row, {"input_ids": [0] * (SEQ_LEN - length), "labels": [-100] * (SEQ_LEN - length)}]
        arrays["lengths"].append(length)
        arrays["positions"].append([at for document in padded for at in range(len(document["labels"]))])
        for key in ("input_ids", "labels"):
            arrays[key].append([value for document in padded for value in document[key]])
    return Samples(**{key: np.array(values, np.int64) for key, values in arrays.items()})


@cache
def reference(path, batch, dtype=torch.float32):
    steps = [[one for row in range(batch) for one in documents(step, row)] for step in range(STEPS)]
    return train_plainly(
        path, steps, partial(torch.optim.SGD, lr=LR, momentum=MOMENTUM), CLIP, balances=False, dtype=dtype
    )


def record_packed_steps(trainer, prepare=None):
    if prepare:
        prepare(trainer)
    steps = []
    for step in range(STEPS):
        grads, samples = [], samples_of([documents(step, row) for row in trainer.my_rows])
        metrics = trainer.train_step(lambda held, into=grads: into.extend(pieces(held, "grad")), samples=samples)
        steps.append((metrics, grads, pieces(trainer.state(), "weight")))
    return steps


def packed_config(model, layout, batch=4):
    """A router's balance is that of a row, and so not that of each document alone."""
    layout = f"data.pack=true train.router_aux_weight=0 {layout}"
    return parity_config(model_folder(model), layout, batch, seq_len=SEQ_LEN)


def assert_packed_parity(model, layout, batch=4, prepare=None, tolerance=TOLERANCE, timeout=240):
    ranks = on_ranks(packed_config(model, layout, batch), record_packed_steps, prepare, timeout=timeout)
    assert_same_steps(ranks, reference(model_folder(model), batch), tolerance)
