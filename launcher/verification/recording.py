"""On the ranks: run the layout, and write down what it computed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from launcher.comm.device import forbid_tf32
from launcher.comm.groups import connect
from launcher.config import Config
from launcher.models.blueprint import Blueprint
from launcher.placement import Placement
from launcher.shards import Box, ShardedTensor
from launcher.shards.model_plan import ModelPlan, is_inside
from launcher.topology import resolve_degrees
from launcher.training.blueprints import blueprint_of
from launcher.training.callback import Metrics
from launcher.training.trainer import Trainer, group_kinds

Tamper = Callable[[Trainer], None]
Activations = dict[tuple[str, str], list[tuple[int, np.ndarray, np.ndarray]]]
"""(module, "output" or "gradient") -> (row of the global batch, token indices, values) for each row seen."""


def record(
    placement: Placement, config: Config, plan: ModelPlan, folder: Path, tamper: Tamper | None, watch_step: int | None
) -> tuple[list[Metrics], Activations]:
    """Write each step's gradients and weights to `folder`; or, with `watch_step`, keep that step's activations."""
    with _trainer(placement, config, plan) as trainer:
        if tamper:
            tamper(trainer)
        seen: Activations = defaultdict(list)
        if watch_step:
            for step in range(1, watch_step + 1):
                if step == watch_step:
                    _watch(trainer, seen)
                trainer.train_step()
            return [], seen

        def write(slot: str, step: int, held: list[ShardedTensor]) -> None:
            pieces = {
                f"{shard.name}|{','.join(map(str, piece.box.offset))}|{piece.owned:d}": view.cpu().clone().contiguous()
                for kind, shard, tensor in held
                if kind == slot
                for piece, view in shard.views(tensor)
            }
            save_file(pieces, folder / f"{slot}_{step}_rank_{placement.rank}.safetensors")

        # So few tokens would never need the loss in chunks, which real runs do.
        trainer.job.task.chunk_logits = trainer.job.task.local_vocab * max(1, config.data.seq_len // 3)
        moved = moved_buffers(config, trainer.blueprint)
        metrics = []

        def write_state(step: int) -> None:
            write("weight", step, trainer.state())
            write("buffer", step, [held for held in trainer.state() if held.shard.name in moved])

        write_state(0)
        for step in range(1, config.train.steps + 1):
            metrics.append(trainer.train_step(partial(write, "grad", step)))
            write_state(step)
        return metrics, seen


def moved_buffers(config: Config, blueprint: Blueprint) -> list[str]:
    """The buffers that training changes."""
    biases = blueprint.router_biases.values() if config.train.router_bias_rate else ()
    return [*biases, *sorted(blueprint.apart & blueprint.buffers)]


def first_step(placement: Placement, config: Config, plan: ModelPlan) -> Metrics:
    with _trainer(placement, config, plan) as trainer:
        # fp16's first loss scale is meant to overflow.
        trainer.restore({"loss_scale": 256.0})
        return trainer.train_step()


@contextmanager
def _trainer(placement: Placement, config: Config, plan: ModelPlan) -> Iterator[Trainer]:
    forbid_tf32()
    if config.optim.name == "muon":
        torch.set_num_threads(1)  # Threads change the order of its sums, and so its rounding to bf16.
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel, placement.world))) as groups:
        trainer = Trainer(config, groups, blueprint=blueprint_of(config, plan=plan))
        trainer.fill_weights()
        # No config key switches off the dropout of the user's own model.
        if trainer.blueprint.randomness and not trainer.job.exact_draws:
            trainer.job.task.eval()
        if trainer.reference:
            trainer.reference.prepare()
        yield trainer


def read_pieces(folder: Path, slot: str, step: int) -> Iterator[tuple[str, Box, bool, Tensor]]:
    """The name, box, ownership and values of every rank's pieces."""
    for path in sorted(folder.glob(f"{slot}_{step}_rank_*.safetensors")):
        for key, values in load_file(path).items():
            name, offset, owned = key.split("|")
            yield name, Box(tuple(int(at) for at in offset.split(",") if at), tuple(values.shape)), owned == "1", values


def comparable_modules(blueprint: Blueprint) -> list[str]:
    """Modules whose output is a hidden state on every layout, in the order in which they return."""
    calls, parts = blueprint.trace.calls, blueprint.parts
    if blueprint.inputs:
        return []
    whole = [block.home for block in blueprint.plan.blocks] + list(blueprint.trace.attention)
    width = calls[parts.layers[0]][0].output.shape if parts.layers else None
    return [
        name
        for name in blueprint.trace.returned
        if len(calls[name]) == 1
        and getattr(calls[name][0].output, "shape", None) == width
        and name != parts.head
        and (name == parts.embedding or name not in parts.before)
        and not any(name != block and is_inside(name, block) for block in whole)
    ]


def watch_modules(modules: dict[str, nn.Module], keep: Callable[[str], Callable[[str, Tensor], None] | None]) -> None:
    """Call `keep(name)` as each module returns; its result is shown the output, and later the output's gradient."""

    def hook(name: str, module: nn.Module, args: Any, result: Any) -> None:
        output = result if isinstance(result, Tensor) else result[0]
        if show := keep(name):
            show("output", output.detach())
            if output.requires_grad:
                output.register_hook(partial(show, "gradient"))

    for name, module in modules.items():
        module.register_forward_hook(torch.compiler.disable(partial(hook, name)))


def _watch(trainer: Trainer, seen: Activations) -> None:
    job, groups = trainer.job, trainer.groups
    batches: list[Any] = []
    done: set[tuple[str, int]] = set()

    def keep(name: str) -> Callable[[str, Tensor], None] | None:
        if not any(job.task.batch is batch for batch in batches):
            batches.append(job.task.batch)
        index = next(index for index, batch in enumerate(batches) if batch is job.task.batch)
        if (name, index) in done:
            return None
        done.add((name, index))
        batch, places = job.task.batch, trainer.microbatch_rows(index)
        mine = between_blocks = job.tokens.select(batch.length) if job.tokens.select else np.arange(batch.length)
        for axis in job.tokens.between_blocks:
            between_blocks = np.split(between_blocks, groups.degrees.size(axis))[groups.at[axis]]

        def show(kind: str, values: Tensor) -> None:
            rows, positions = batch.origins(mine if values.shape[1] == len(mine) else between_blocks)
            on_host = values.cpu().numpy()
            for row, place in enumerate(places.tolist()):
                seen[name, kind].append((place, positions[rows == row], on_host[rows == row]))

        return show

    present = dict(job.model.named_modules())
    parts = trainer.blueprint.parts
    for name in (*parts.before, *parts.layers, *parts.after):
        if not job.parameter_names([present[name]]):  # It stands in for a module of another stage.
            del present[name]
    watch_modules({name: present[name] for name in comparable_modules(trainer.blueprint) if name in present}, keep)
