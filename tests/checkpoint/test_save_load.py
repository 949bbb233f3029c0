"""Saving and loading on real ranks, with made-up state."""

import resource
from math import prod
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from launcher import disks
from launcher.checkpoint import Key, Metadata, open_checkpoint
from launcher.checkpoint.load import load, open_together
from launcher.checkpoint.save import Saver
from launcher.cluster import run_ranks
from launcher.errors import RequestError, RunError
from launcher.shards import Shard, ShardedTensor, even_ranges
from tests.checkpoint.helpers import assert_equal, flip, manifest, weights_of, write_checkpoint

RANKS = 3
WHOLE = {"wide": torch.arange(60 * 6000.0).reshape(60, 6000), "scalar": torch.tensor(5), "none": torch.zeros(0, 2)}
WHOLE |= {f"replica.{index}": torch.full((50,), index, dtype=torch.bfloat16) for index in range(2)}


def held(shard, filled):
    local = torch.zeros(shard.local_shape, dtype=WHOLE[shard.name].dtype)
    for piece, view in shard.views(local) if filled else ():
        view.copy_(WHOLE[shard.name][piece.box.slices])
    return ShardedTensor("weight", shard, local)


def state(dim, filled=True):
    """`wide` is cut along `dim`, and all else is on every rank."""
    rank, shards = dist.get_rank(), {name: Shard.whole(name, tensor.shape) for name, tensor in WHOLE.items()}
    wide = shards.pop("wide").select(dim, [even_ranges(WHOLE["wide"].shape[dim], RANKS)[rank]])
    return [held(shard, filled) for shard in (wide, *(shard.replicated(rank == 0) for shard in shards.values()))]


def at(step):
    return Metadata(counters={"step": step})


def error_of(call):
    try:
        call()
    except (RunError, RequestError) as error:
        return str(error)


def bytes_read_to_load(path, dim):
    target, checkpoint = state(dim, filled=False), open_together(path, dist.group.WORLD)
    before = psutil.Process().io_counters().read_chars
    load(checkpoint, target, dist.group.WORLD)
    read = psutil.Process().io_counters().read_chars - before
    assert all(torch.equal(found.tensor, wanted.tensor) for found, wanted in zip(target, state(dim), strict=True))
    return read


def flips_that_go_unnoticed(path):
    """Each chunk is damaged in turn. They are columns, and the ranks hold uneven rows, some of them twice."""
    rank, shapes = dist.get_rank(), {f"t{rows}": (rows, 5) for rows in (2, 3, 7, 11)}
    if rank == 0:
        write_checkpoint(path, {Key("weight", name): torch.rand(shape) for name, shape in shapes.items()}, ranks=4)
    dist.barrier()
    target = []
    for name, shape in shapes.items():
        rows = even_ranges(shape[0], 2)[rank % 2]
        shard = Shard.whole(name, shape).select(0, [rows]).replicated(rank < 2)
        target.append(ShardedTensor("weight", shard, torch.zeros(shard.local_shape)))
    unnoticed = []
    for blob in open_checkpoint(path).blobs():
        dist.barrier()
        for is_damaged in (True, False):
            if rank == 0:
                flip(blob.path, blob.start + blob.nbytes - 1)
            checkpoint = open_together(path, dist.group.WORLD)
            if bool(error_of(lambda: load(checkpoint, target, dist.group.WORLD))) != is_damaged:  # noqa: B023
                unnoticed.append(blob)
    return unnoticed


def story(placement, folder):
    dist.init_process_group("gloo", store=placement.store, rank=placement.rank, world_size=placement.world)
    seen, live = {}, state(dim=0)
    saver = Saver(folder, live, dist.new_group(), keep=2)
    saver.save(live, at(1))
    saver.save(live, at(2), background=True)
    for _, _, tensor in live:
        tensor.zero_()
    saver.wait()
    seen["read"] = [bytes_read_to_load(folder / "step_2", dim) for dim in (0, 1)]

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if placement.rank == 1 else limits[0], limits[1]))
    saver.save(live, at(3), background=True)
    seen["no room"] = error_of(saver.wait)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    # As a node whose cache still leads to another folder of that name.
    path = folder / ("step_1" if placement.rank == 2 else "step_2")
    with mock.patch.object(disks, "cache_seconds", return_value=-100):
        seen["stale"] = error_of(lambda: open_together(path, dist.group.WORLD))
    seen["unnoticed"] = flips_that_go_unnoticed(folder.with_name("cut"))

    if placement.rank == 0:
        flip(folder / "step_1" / "rank_2.safetensors", 100_000)
    dist.barrier()
    seen["flipped"] = [error_of(lambda dim=dim: bytes_read_to_load(folder / "step_1", dim)) for dim in (0, 1)]
    seen["gap"] = error_of(lambda: Saver(folder, live[1:] if placement.rank else live, dist.group.WORLD))
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "checkpoints"


@pytest.fixture(scope="module")
def seen(folder):
    return run_ranks(story, folder, ranks=RANKS, timeout=120)


def test_a_background_save_holds_the_state_as_it_was_when_it_began(seen, folder):
    found = weights_of(folder / "step_2")
    assert found.pop("none") is None
    assert_equal(found, {name: tensor for name, tensor in WHOLE.items() if tensor.numel()})


def test_each_element_is_written_once(seen, folder):
    entries = manifest(folder / "step_2")["tensors"]
    assert all(sum(prod(chunk["size"]) for chunk in entry["chunks"]) == prod(entry["shape"]) for entry in entries)


def test_a_rank_reads_its_share_and_once_more_only_to_verify_chunks_that_were_cut(seen):
    share = WHOLE["wide"].nbytes / RANKS
    for rank in seen:
        assert rank["read"] == pytest.approx([share, 2 * share], rel=0.02)


def test_a_failed_save_is_raised_on_every_rank_and_leaves_the_earlier_ones(seen, folder):
    assert all("step 3 could not be saved" in rank["no room"] for rank in seen)
    assert "rank 1 could not write rank_1.safetensors: File too large" in seen[0]["no room"]
    assert sorted(path.name for path in folder.iterdir()) == ["step_1", "step_2"]


def test_a_flipped_byte_stops_every_rank_whether_or_not_one_reads_its_chunk_whole(seen):
    assert all("step_1/rank_2.safetensors: bytes" in error for rank in seen for error in rank["flipped"])


def test_damage_to_any_chunk_is_found_though_no_rank_reads_it_whole(seen):
    assert [rank["unnoticed"] for rank in seen] == [[]] * RANKS


def test_ranks_that_see_different_checkpoints_under_one_name_are_refused(seen):
    assert all("rank 2 cannot read the checkpoint that rank 0 sees" in rank["stale"] for rank in seen)


def test_shards_that_do_not_add_up_are_refused_before_any_save(seen):
    assert all("wide cannot be saved" in rank["gap"] for rank in seen)
