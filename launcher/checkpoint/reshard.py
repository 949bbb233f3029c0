"""Rewrite a checkpoint for another layout, from its manifest alone."""

from collections import defaultdict
from dataclasses import asdict, replace

from launcher.checkpoint.destination import Destination
from launcher.checkpoint.manifest import Checkpoint, Key, ShardFile, chunks_of
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import tiling_fault
from launcher.config import Config
from launcher.config.schema.parallel import EngineConfig
from launcher.errors import RunError, refuse
from launcher.plugin import lay_out, plugins_for
from launcher.shards import Box, Shard, even_ranges
from launcher.shards.model_plan import ModelPlan
from launcher.topology import resolve_topology


def reshard(source: Checkpoint, destination: Destination, config: Config, stream: Stream) -> None:
    """Each rank of the layout gets one file, with the elements that it owns under the default engine."""
    topology, config = resolve_topology(config.parallel), replace(config, engine=EngineConfig())
    shapes = {name: tensor.shape for name, tensor in source.weights.items()}
    plan = ModelPlan(shapes, **source.metadata.cuts) if source.metadata.cuts else None
    if plan:
        refuse(problem for plugin in plugins_for(config, topology.degrees) for problem in plugin.check_layout(plan))
    keys: dict[str, list[Key]] = defaultdict(list)
    # Optimizer state of another shape than its weight, such as a factor of it, is never cut.
    uncut = [key for key, tensor in source.tensors.items() if tensor.shape != shapes[key.name]]
    for key, tensor in source.tensors.items():
        if tensor.shape == shapes[key.name]:
            keys[key.name].append(key)
    files, tiles = [], defaultdict(list)
    for rank in range(topology.world):
        chunks = []
        if plan:
            shards = lay_out(plan, config, topology.degrees, topology.coordinates(rank)).held_shards()
        else:
            shards = [_even_share(Shard.whole(name, shape), topology.world, rank) for name, shape in shapes.items()]
        for name, box in ((shard.name, piece.box) for shard in shards for piece in shard.pieces if piece.owned):
            tiles[name].append(box)
            chunks += [chunk for key in keys[name] for chunk in chunks_of(key, source.tensors[key].dtype, box)]
        for key in uncut[rank :: topology.world]:
            chunks += chunks_of(key, source.tensors[key].dtype, Box.whole(source.tensors[key].shape))
        files.append(ShardFile(rank, chunks))
    for name, shape in shapes.items():
        if fault := tiling_fault(shape, tiles[name]):
            raise RunError(f"{name} cannot be cut for {topology.degrees}: {fault}")

    saved = source.metadata.config
    if saved:  # An import has no config.
        saved = saved | {"parallel": asdict(config.parallel)}
    metadata = replace(source.metadata, degrees=asdict(topology.degrees), config=saved)
    with destination.writing(source.path) as folder:
        stream.verify(source.headers)
        stream.write_checkpoint(folder, metadata, source.tensors, files)


def _even_share(whole: Shard, world: int, rank: int) -> Shard:
    if not whole.shape:
        return whole.replicated(rank == 0)
    return whole.select(0, [even_ranges(whole.shape[0], world)[rank]])
