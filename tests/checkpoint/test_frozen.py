"""Frozen weights are stored once, and each checkpoint is whole all the same."""

import errno
import os
import shutil
import signal
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from launcher.checkpoint import Metadata, open_checkpoint
from launcher.checkpoint.folders import clear_unfinished, published
from launcher.checkpoint.save import Saver
from launcher.cluster import run_ranks
from launcher.shards import Shard, ShardedTensor, even_ranges
from tests.checkpoint.helpers import assert_equal, flip, launch, weights_of

BASE = torch.arange(600.0).view(20, 30)
FROZEN = ("rank_0_frozen.safetensors", "rank_1_frozen.safetensors")


def weights_at(step, base=BASE):
    return {"base": base, "adapter": torch.full((4, 6), float(step))}


def state(weights, dim=0):
    held = []
    for name, whole in weights.items():
        span = even_ranges(whole.shape[dim], dist.get_world_size())[dist.get_rank()]
        shard = Shard.whole(name, whole.shape).select(dim, [span])
        held.append(ShardedTensor("weight", shard, whole.narrow(dim, span.start, len(span)).contiguous()))
    return held


def save(folder, step, base=BASE, dim=0, keep=None, background=False):
    """Each with a saver of its own, as after a restart."""
    live = state(weights_at(step, base), dim)
    saver = Saver(folder, live, dist.group.WORLD, keep, frozen={"base"})
    saver.save(live, Metadata(counters={"step": step}), background)
    saver.wait()


def story(placement, root):
    dist.init_process_group("gloo", store=placement.store, rank=placement.rank, world_size=placement.world)
    for name in ("same", "pruned", "changed", "recut", "damaged", "no links"):
        save(root / name, 1)
    save(root / "same", 2, background=True)
    for step in (2, 3):
        save(root / "pruned", step, keep=1)
    save(root / "changed", 2, base=BASE + 1)
    save(root / "recut", 2, dim=1)
    flip(root / "damaged" / "step_1" / FROZEN[placement.rank])
    save(root / "damaged", 2)
    with mock.patch.object(Path, "hardlink_to", side_effect=OSError(errno.EPERM, "Operation not permitted")):
        save(root / "no links", 2)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    run_ranks(story, folder, ranks=2, timeout=120)
    return folder


def shared(folder):
    return [file.name for file in sorted(folder.glob("step_2/*")) if file.samefile(folder / "step_1" / file.name)]


def test_checkpoints_share_the_files_of_frozen_weights_and_no_others(root):
    assert shared(root / "same") == list(FROZEN)
    for step in (1, 2):
        assert_equal(weights_of(root / "same" / f"step_{step}"), weights_at(step))


def test_a_checkpoint_is_whole_when_the_others_are_pruned_and_when_it_is_copied_or_resharded(root, tmp_path):
    (last,) = (root / "pruned").iterdir()
    copy = shutil.copytree(last, tmp_path / "copy")
    assert launch("inspect", copy) == launch("reshard", last, tmp_path / "recut", "parallel.sharding=3") == 0
    for folder in (last, copy, tmp_path / "recut"):
        assert_equal(weights_of(folder), weights_at(3))


@pytest.mark.parametrize("name", ["changed", "recut", "damaged", "no links"])
def test_a_file_that_cannot_be_shared_is_written_and_the_earlier_one_is_left_alone(root, name):
    assert shared(root / name) == []
    assert launch("inspect", root / name / "step_2") == 0
    assert_equal(weights_of(root / name / "step_2"), weights_at(2, BASE + 1 if name == "changed" else BASE))
    if name != "damaged":
        assert_equal(weights_of(root / name / "step_1"), weights_at(1))


def save_until_killed(folder, base, calls):
    """In a child, which kills itself ahead of that many calls that change the disk. Returns whether it did."""
    live = state(weights_at(2, base))
    saver = Saver(folder, live, dist.group.WORLD, keep=1, frozen={"base"})
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    made = count()

    def deadly(function):
        def call(*args, **kwargs):
            if next(made) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    try:
        for name in ("link", "unlink", "pwrite", "fsync", "rename", "rmdir", "mkdir"):
            setattr(os, name, deadly(getattr(os, name)))
        # The group's threads stay behind in the parent, and one rank has nobody to talk to.
        mock.patch("launcher.checkpoint.save.gather", lambda value, _: [value]).start()
        mock.patch("launcher.checkpoint.save.from_first", lambda work, _: work()).start()
        saver.save(live, Metadata(counters={"step": 2}))
        os._exit(0)
    finally:
        os._exit(1)


def killed_everywhere(placement, root):
    dist.init_process_group("gloo", store=placement.store, rank=0, world_size=1)
    survivors = []
    for index, base in enumerate((BASE, BASE + 1)):
        for calls in count():
            folder = root / f"{index}_{calls}"
            save(folder, 1)
            was_killed = save_until_killed(folder, base, calls)
            clear_unfinished(folder)
            survivors.append(open_checkpoint(folder).step)
            for path in published(folder):
                step = open_checkpoint(path).step
                assert_equal(weights_of(path), weights_at(step, base if step == 2 else BASE))
            if not was_killed:
                break
    return survivors


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    (survivors,) = run_ranks(killed_everywhere, tmp_path, ranks=1, timeout=120)
    assert survivors.count(1) > 10 and survivors.count(2) > 10
