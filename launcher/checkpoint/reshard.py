"""Rewrite a checkpoint for another layout, from its manifest alone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import cast

from launcher.checkpoint.destination import Destination
from launcher.checkpoint.manifest import Checkpoint, Key, ShardFile, chunks_of
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import tiling_fault
from launcher.config.schema.parallel import ParallelConfig
from launcher.errors import Problem, RunError, refuse
from launcher.models.layout import Cuts, shards_of, stage_ranks
from launcher.shards import Box, Shard, even_ranges
from launcher.topology import Topology, resolve_topology


def reshard(source: Checkpoint, destination: Destination, parallel: ParallelConfig, stream: Stream) -> None:
    """Each rank of the layout gets one file, with the elements that it owns."""
    topology = resolve_topology(parallel)
    if source.metadata.cuts:
        refuse(_layout_problems(source, parallel))
    keys: dict[str, list[Key]] = defaultdict(list)
    for key in source.tensors:
        keys[key.name].append(key)
    files, tiles = [], defaultdict(list)
    for rank in range(topology.world):
        chunks = []
        for name, box in _owned(source, parallel, topology, rank):
            tiles[name].append(box)
            chunks += [chunk for key in keys[name] for chunk in chunks_of(key, source.tensors[key].dtype, box)]
        files.append(ShardFile(rank, chunks))
    for key, tensor in source.tensors.items():
        if fault := tiling_fault(tensor.shape, tiles[key.name]):
            raise RunError(f"{key} cannot be cut for {topology.degrees}: {fault}")

    config = source.metadata.config and source.metadata.config | {"parallel": asdict(parallel)}
    metadata = replace(source.metadata, degrees=asdict(topology.degrees), config=config)
    with destination.writing(source.path) as folder:
        stream.verify(source.headers)
        stream.write_checkpoint(folder, metadata, source.tensors, files)


def _owned(source: Checkpoint, parallel: ParallelConfig, topology: Topology, rank: int) -> Iterator[tuple[str, Box]]:
    shapes = {name: tensor.shape for name, tensor in source.weights.items()}
    if source.metadata.cuts:
        shards = shards_of(source.metadata.cuts, shapes, parallel, topology, rank)
    else:
        shards = [_even_share(Shard.whole(name, shape), topology.world, rank) for name, shape in shapes.items()]
    return ((shard.name, piece.box) for shard in shards for piece in shard.pieces if piece.owned)


def _even_share(whole: Shard, world: int, rank: int) -> Shard:
    if not whole.shape:
        return whole.replicated(rank == 0)
    return whole.select(0, [even_ranges(whole.shape[0], world)[rank]])


def _layout_problems(source: Checkpoint, parallel: ParallelConfig) -> Iterator[Problem]:
    cuts, weights = cast(Cuts, source.metadata.cuts), source.weights
    layers, stages, given = len(cuts["layer_costs"]), len(stage_ranks(parallel)), parallel.stage_layers
    if stages > 1 and given and (len(given) != stages or sum(given) != layers):
        yield Problem("parallel.stage_layers", f"{given} is not {layers} layers in {stages} stages", "leave it out")
    elif stages > max(1, layers):
        yield Problem("parallel.pp", f"the model has {layers} layers, too few for {stages} stages", "lower it")
    experts = max((weights[name].shape[0] for name in weights if cuts["tensors"][name].get("expert")), default=0)
    if parallel.ep > max(1, experts):
        yield Problem("parallel.ep", f"the model has {experts} experts, too few for {parallel.ep} ranks", "lower it")
    sections = [section for cut in cuts["tensors"].values() for section in cut.get("sections", ())]
    heads = min((section["queries"] for section in sections if "queries" in section), default=parallel.mp)
    if parallel.mp > heads:
        yield Problem(
            "parallel.mp", f"the model has {heads} attention heads, too few for {parallel.mp} ranks", "lower it"
        )
