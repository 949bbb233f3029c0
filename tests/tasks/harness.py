"""The parity harness, for rows that are a model's keyword arguments."""

from functools import cache

import torch

from launcher.config import compose
from tests.parity.harness import CLIP, LR, MOMENTUM, assert_same_steps, expand, on_same_ranks, record_steps, scratch
from tests.tasks import tiny

BATCH, STEPS = 8, 2


@cache
def folder_of(name):
    tiny.save_model(name, scratch() / f"task_{name}")
    return scratch() / f"task_{name}"


def words_for(name, layout=""):
    return expand(
        f"model=hf model.path={folder_of(name)} data._target_=tests.tasks.tiny.rows data.args.name={name} "
        f"data.seq_len=24 data.shuffle=false train.global_batch={BATCH} train.micro_batch=2 train.steps={STEPS} "
        f"train.clip_norm={CLIP} optim=sgd optim.lr={LR} optim.momentum={MOMENTUM} "
        f"cluster.device=cpu cluster.backend=gloo cluster.timeout=300 {layout}"
    )


def config_for(name, layout=""):
    return compose(words_for(name, layout))


def plain_steps(name, batches=None, frozen=()):
    model = tiny.auto_class(name).from_pretrained(folder_of(name), dtype=torch.float32, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        parameter.requires_grad &= not any(part in key for part in frozen)
    batches = batches or [tiny.rows(name)[step * BATCH : (step + 1) * BATCH] for step in range(STEPS)]
    return tiny.train_plainly(name, model, batches, lambda all_: torch.optim.SGD(all_, LR, MOMENTUM), CLIP)


reference = cache(plain_steps)


def assert_parity(cases, expected=reference):
    """`cases` are (model, layout), all for the same number of ranks."""
    results = on_same_ranks([config_for(*case) for case in cases], record_steps, timeout=600)
    for case, ranks in zip(cases, results, strict=True):
        try:
            assert_same_steps(ranks, expected(case[0]))
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from error
