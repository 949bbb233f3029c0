"""What a save and a resume cost one rank of 4,096, and the first rank: python -m benchmarks.checkpoint_scale

The model has the shapes of Llama 3.1 405B, with Adam's state. One rank at a time runs the real code in a process of
its own, with the other ranks' messages made beforehand. It writes and reads its real share of bytes. They are zeros, so
the other ranks' files can be sparse. Its tensors share one buffer, so the rise in memory is that of the bookkeeping.
"""

import os
import pickle
import resource
import tempfile
import time
import traceback
from argparse import ArgumentParser
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import torch

from launcher.checkpoint import Metadata, load, save
from launcher.checkpoint.blobs import checksum
from launcher.checkpoint.manifest import Key, ShardFile, file_name
from launcher.checkpoint.writers import files_of, make_offer, plan_writes
from launcher.shards import Shard, ShardedTensor

LAYERS, WIDTH, MLP, KEYS, WORDS = 126, 16384, 53248, 1024, 128256
SLOTS = ("weight", "exp_avg", "exp_avg_sq")
# The shape, and the dim that mp cuts.
ENDS = {"embed_tokens": ((WORDS, WIDTH), 0), "norm": ((WIDTH,), None), "lm_head": ((WORDS, WIDTH), 0)}
LAYER = {
    "input_layernorm": ((WIDTH,), None),
    "self_attn.q_proj": ((WIDTH, WIDTH), 0),
    "self_attn.k_proj": ((KEYS, WIDTH), 0),
    "self_attn.v_proj": ((KEYS, WIDTH), 0),
    "self_attn.o_proj": ((WIDTH, WIDTH), 1),
    "post_attention_layernorm": ((WIDTH,), None),
    "mlp.gate_proj": ((MLP, WIDTH), 0),
    "mlp.up_proj": ((MLP, WIDTH), 0),
    "mlp.down_proj": ((WIDTH, MLP), 1),
}
ZEROS = torch.zeros(1 << 23)


@dataclass(frozen=True)
class Layout:
    mp: int
    sharding: int
    pp: int = 1

    def __str__(self):
        return " ".join(f"{axis}={size}" for axis, size in vars(self).items() if size > 1)

    def state(self, rank, layers=LAYERS):
        stage, rest = divmod(rank, self.sharding * self.mp)
        shard_index, mp_index = divmod(rest, self.mp)
        mine = [layer for layer in range(layers) if layer * self.pp // layers == stage]
        tensors = {f"model.layers.{layer}.{name}.weight": cut for layer in mine for name, cut in LAYER.items()}
        tensors |= {name: cut for name, cut in ENDS.items() if stage == (0 if name == "embed_tokens" else self.pp - 1)}
        held = []
        for name, (shape, dim) in tensors.items():
            shard = Shard.whole(name, shape)
            shard = shard.replicated(mp_index == 0) if dim is None else _part(shard, dim, self.mp, mp_index)
            shard = _part(shard, 0, self.sharding, shard_index)
            held += [ShardedTensor(slot, shard, ZEROS[: shard.numel].view(shard.local_shape)) for slot in SLOTS]
        return held


def _part(shard, dim, parts, index):
    length = -(-shard.local_shape[dim] // parts)
    return shard.select(dim, [range(shard.local_shape[dim])[index * length : (index + 1) * length]])


def offers_of(layout):
    """Each rank's own, for a layout without pp. All layers are cut alike, so one is cut and the others follow it."""
    shapes, _ = save.holdings_of(layout.state(0))
    roster, offers = make_offer(shapes, {}).roster, []
    short = list(save.holdings_of(layout.state(0, layers=1))[0])
    like = np.array([short.index(Key(key.slot, _in_first_layer(key.name))) for key in shapes])
    for rank in range(layout.mp * layout.sharding):
        weights = [held for held in layout.state(rank, layers=1) if held.slot == "weight"]
        offer = make_offer(*save.holdings_of(weights))
        offers.append(replace(offer, roster=roster, holding_of=offer.holding_of[like // len(SLOTS)]))
    return offers


def _in_first_layer(name):
    return ".".join("0" if part.isdigit() else part for part in name.split("."))


@cache
def _checksum_of_zeros(nbytes):
    return checksum(bytes(nbytes))


def write_sparse(folder, offers, read_ranks):
    """Every rank's file and its record. Only the files of `read_ranks` get a header, and the others their length."""
    index, shares = plan_writes(offers, ())
    counts = np.bincount(list(index.tiling_of.values()))
    records = []
    for rank, share in enumerate(shares):
        if rank in read_ranks:
            (file,) = files_of(rank, share, index.shapes, index.tiling_of, ())
            header = file.header({label: _checksum_of_zeros(chunk.nbytes) for label, chunk in file.chunks.items()})
            record = file.record(header)
        else:
            nbytes = sum(4 * int(counts[number]) * box.numel for number, boxes in share.items() for box in boxes)
            header, record = b"", ShardFile(rank, []).record(b"")._replace(bytes=nbytes)
        path = folder / file_name(rank, False)
        path.write_bytes(header)
        os.truncate(path, record.bytes)
        records.append({path.name: record})
    return index, shares, records


def as_rank(rank, gathered=(), told=(), share=None):
    """Stand in for the other ranks. `gathered` is what the first rank gets from them, and `told` what it tells them."""
    gathered, told, stack = iter(gathered), iter(told), ExitStack()

    def gather(value, _):
        pickle.dumps(value)
        return [pickle.loads(message) for message in next(gathered)] if rank == 0 else []

    def from_first(decide, _):
        return pickle.loads(pickle.dumps(decide() if rank == 0 else next(told)))

    def scatter(mine, shares, **_):
        sent = [pickle.dumps(one) for one in shares or [share]]
        mine[0] = pickle.loads(sent[0])

    for module in (save, load):
        stack.enter_context(mock.patch.multiple(module, gather=gather, from_first=from_first))
    stack.enter_context(mock.patch.object(save.dist, "scatter_object_list", scatter))
    stack.enter_context(mock.patch.object(save, "token_hex", lambda _: "a"))
    return stack


def measure(title, work):
    """In a child, whose peak memory starts as its size now."""
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, title
        return
    status = 1
    try:
        before, started = psutil.Process().memory_info().rss, time.perf_counter()
        work()
        usage, seconds = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter() - started
        rise = max(0, usage.ru_maxrss * 1024 - before) / 1e6
        print(f"| {title} | {seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {rise:.0f} MB |", flush=True)
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--sharding", type=int, default=512, help="beside mp=8: 512 or 1024")
    saved = Layout(mp=8, sharding=parser.parse_args().sharding)
    other, world = Layout(mp=8, sharding=saved.sharding // 8, pp=8), saved.mp * saved.sharding
    torch.set_num_threads(1)
    offers, rank, metadata = offers_of(saved), 9, Metadata(counters={"step": 1})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        unfinished, finished = folder / ".unfinished-a-step_1", folder / "step_1"
        unfinished.mkdir()
        # On the other layout, rank 9 holds rows of the first 16 sharding ranks. Norms have a writer among their copies.
        index, shares, records = write_sparse(unfinished, offers, range(16 * saved.mp))
        chunks = sum(len(index.tilings[number]) for number in index.tiling_of.values())
        total = sum(4 * prod(shape) for _, shape in index.shapes.values())
        print(f"{world} ranks, {len(index.shapes)} tensors, {chunks:,} chunks, {total / world / 1e9:.2f} GB a rank\n")
        print("| Work | Seconds | CPU seconds | Rise in peak memory |\n|---|---|---|---|", flush=True)

        def saving(rank):
            state, group = saved.state(rank), SimpleNamespace(rank=lambda: rank, size=lambda: world)
            return lambda: save.Saver(folder, state, group).save(state, metadata)

        def resuming(layout, rank):
            state, group = layout.state(rank), SimpleNamespace(rank=lambda: rank, size=lambda: world)
            return lambda: load.load(load.open_together(finished, group), state, group)

        def run(title, work, *arguments, **messages):
            with as_rank(*arguments, **messages):
                measure(title, work)

        run("One rank plans and saves", saving(rank), rank, told=[index.tiling_of, "a", None], share=shares[rank])
        messages = [list(map(pickle.dumps, sent)) for sent in (offers, records)]
        run("Rank 0 plans for all, saves and publishes", saving(0), 0, gathered=messages)
        told = [load.read_manifest(finished).seal, None, None]
        run(f"One rank resumes on {saved}", resuming(saved, rank), rank, told=told)
        run(f"One rank resumes on {other}", resuming(other, rank), rank, told=told)
        run("Rank 0 checks all files and resumes", resuming(saved, 0), 0, gathered=[[pickle.dumps(None)] * world] * 2)
        print(f"\nThe manifest has {(finished / 'manifest.json').stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
