"""A checkpoint's bookkeeping grows as tensors plus ranks. benchmarks/checkpoint_scale.py has the times."""

import json
from collections import Counter

import pytest
import torch

from benchmarks.checkpoint_scale import Layout, offers_of
from launcher.checkpoint import Key, Metadata, open_checkpoint
from launcher.checkpoint.manifest import Chunk, FileRecord, file_name, write_manifest
from launcher.checkpoint.snapshot import allocate_snapshot
from launcher.checkpoint.writers import files_of, make_offer, plan_writes
from launcher.shards import Box
from tests.checkpoint.helpers import flip, sample_state, write_checkpoint


@pytest.mark.slow
def test_the_manifest_of_405b_on_4096_ranks_is_a_few_megabytes(tmp_path):
    index, _ = plan_writes(offers_of(Layout(mp=8, sharding=512)), ())
    write_manifest(tmp_path, Metadata(), index, {file_name(rank, False): FileRecord(0, 0, "") for rank in range(4096)})
    assert sum(len(index.tilings[number]) for number in index.tiling_of.values()) > 8_000_000
    assert (tmp_path / "manifest.json").stat().st_size < 4_000_000


def test_replicas_take_turns_and_more_layers_make_no_more_tilings():
    def plan(layers):
        shapes = {Key("weight", f"layers.{layer}"): ("F32", (16,)) for layer in range(layers)}
        held = [dict.fromkeys(shapes, ((Box((rank % 16,), (1,)), rank < 16),)) for rank in range(64)]
        index, shares = plan_writes([make_offer(shapes, holdings) for holdings in held], ())
        files = [file for rank in range(64) for file in files_of(rank, shares[rank], shapes, index.tiling_of, ())]
        written = Counter((chunk, file.name) for file in files for chunk in file.chunks.values())
        listed = ((key, tile) for key in shapes for tile in index.tilings[index.tiling_of[key]])
        assert written == Counter((Chunk(key, "F32", tile.box), tile.file) for key, tile in listed)
        assert [len(file.chunks) for file in files] == [layers // 4] * 64
        return index.tilings

    assert plan(4) == plan(100)


def test_a_reader_parses_only_the_headers_of_the_files_that_it_reads(tmp_path):
    folder = write_checkpoint(tmp_path / "c", sample_state(), ranks=4)
    assert "chunks" not in json.loads((folder / "manifest.json").read_text())["tensors"][0]
    for rank in (0, 2, 3):
        flip(folder / file_name(rank, False), 20)
    columns = open_checkpoint(folder).weights["embed"].narrow(1, range(2, 4)).read().view("float32")
    assert torch.equal(torch.from_numpy(columns), sample_state()["weight", "embed"][:, 2:4])


def test_a_snapshot_is_in_blocks_that_pinning_does_not_round_up():
    views = {Chunk(Key("weight", str(n)), "F32", Box((0,), (7000,))): torch.full((7000,), float(n)) for n in range(300)}
    views[Chunk(Key("weight", "odd"), "BF16", Box((), ()))] = torch.tensor(3, dtype=torch.bfloat16)
    snapshot = allocate_snapshot(views)
    for chunk, copy in snapshot.items():
        copy.copy_(views[chunk])
    assert all(torch.equal(snapshot[chunk], view) for chunk, view in views.items())
    blocks = {copy.untyped_storage().data_ptr(): copy.untyped_storage().nbytes() for copy in snapshot.values()}
    assert all(size.bit_count() == 1 for size in blocks.values())
    assert sum(blocks.values()) < 1.02 * sum(chunk.nbytes for chunk in views)
