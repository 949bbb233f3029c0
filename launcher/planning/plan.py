"""A layout's memory, traffic and speed, with no ranks and no weights."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import torch

from launcher.cluster.sites import as_if_queued
from launcher.config import Config
from launcher.config.changes import changed
from launcher.config.checks import batch_problems
from launcher.errors import Problem, RequestError, refuse
from launcher.hardware import Hardware
from launcher.planning.case import Case
from launcher.planning.memory import Memory, rank_memory
from launcher.planning.model import Model
from launcher.planning.scaling import scaled_costs
from launcher.planning.speed import Seconds, step_seconds
from launcher.planning.traffic import rank_transfers
from launcher.topology import Degrees, requested_ranks, resolve_degrees, resolve_topology
from launcher.topology.nodes import fills_devices
from launcher.training.objective_checks import objective_problems
from launcher.training.preflight import model_problems, teacher_problems
from launcher.training.teacher import frozen_config, frozen_degrees


@dataclass(frozen=True)
class Nodes:
    """The machines of a run."""

    hardware: Hardware
    world: int
    ranks_per_node: int


def find_nodes(config: Config, hardware: Hardware) -> Nodes:
    """As a launch would find them, but on as many GPU nodes as the degrees need if `cluster.nodes` is left at 1."""
    cluster, needed = config.cluster, resolve_degrees(config.parallel).world
    if hardware.device == "cpu" or cluster.gpus_per_node or cluster.ranks_per_node != "auto":
        return requested_nodes(config, hardware)
    per_node = hardware.devices_per_node
    if cluster.nodes == 1 and needed > per_node:
        return Nodes(hardware, needed, ranks_on_a_node(needed, hardware))
    world = cluster.nodes * per_node if fills_devices(config) else requested_ranks(config) or needed
    if world > cluster.nodes * per_node:
        cause = f"the degrees need {world} GPUs, and {cluster.nodes} nodes have {cluster.nodes * per_node}"
        raise RequestError(Problem("cluster.nodes", cause, f"use cluster.nodes={-(-world // per_node)}"))
    return Nodes(hardware, world, world // cluster.nodes)


def requested_nodes(config: Config, hardware: Hardware) -> Nodes:
    """Where the `cluster` keys, or else the degrees, say how many ranks there are."""
    cluster, world = config.cluster, requested_ranks(config) or resolve_degrees(config.parallel).world
    per_node, gpus = world // cluster.nodes, hardware.devices_per_node
    # Only gloo lets ranks share a GPU.
    asked = {
        "gpus_per_node": cluster.gpus_per_node or 0,
        "ranks_per_node": 0 if cluster.backend == "gloo" else per_node,
    }
    for key, count in asked.items():
        if hardware.device == "cuda" and count > gpus:
            cause = f"asks for {count} GPUs on a node, and a node of {hardware.name} has {gpus}"
            fix = f"use more nodes, or describe yours with hardware.devices_per_node={count}"
            raise RequestError(Problem(f"cluster.{key}", cause, fix))
    return Nodes(hardware, world, per_node)


def ranks_on_a_node(world: int, hardware: Hardware) -> int:
    """On the fewest GPU nodes that can each have as many."""
    return next(count for count in range(hardware.devices_per_node, 0, -1) if world % count == 0)


def layout_problems(config: Config, degrees: Degrees, model: Model, hardware: Hardware) -> list[Problem]:
    """Why a launch would refuse this layout."""
    if hardware.device == "cuda":
        config = as_if_queued(config)
    problems = [*batch_problems(config, degrees.data_parallel_size), *model_problems(config, degrees, model.blueprint)]
    problems += objective_problems(model.objective, config, degrees, model.blueprint)
    if model.teacher:
        problems += teacher_problems(config, degrees, model.teacher.blueprint)
    return problems


def make_plan(config: Config, nodes: Nodes, model: Model) -> "Plan":
    """If the run does not fit, each `auto` goes through its plugin's fallbacks until it does, or there are no more."""
    degrees = resolve_topology(config.parallel, nodes.world).degrees
    refuse(layout_problems(config, degrees, model, nodes.hardware))
    microbatch = model.microbatch(config, degrees, nodes.hardware.device)
    plan = Plan(Case(model, nodes.hardware, config, degrees, nodes.ranks_per_node, microbatch))
    for fallback in [one for plugin in plan.case.layout.plugins for one in plugin.fallbacks()]:
        if not plan.fits:
            with suppress(RequestError):  # `parallel.order` may have no place for it.
                plan = Plan(make_plan(changed(config, fallback), nodes, model).case, fallback)
    return plan


@dataclass
class Plan:
    case: Case
    fallback: dict[str, Any] = field(default_factory=dict)
    """What an `auto` has become, so that the run fits."""

    @cached_property
    def memory(self) -> list[Memory]:
        """Of each rank of the pipeline."""
        memory = [rank_memory(self.case, load) for load in self.case.loads]
        if self.teacher:
            teacher, last = self.teacher.case, self.case.layout.stage_ranks[-1]
            for rank, theirs in enumerate(self.teacher.memory):
                memory[rank] = memory[rank]._replace(parameters=memory[rank].parameters + theirs.parameters)
            # The last stage keeps the teacher's hidden states of all microbatches, with all their tokens.
            tokens = teacher.layout.tokens
            hidden = (
                teacher.activation_bytes * teacher.degrees.size(*tokens.between_blocks) * teacher.layout.microbatches
            )
            memory[last] = memory[last]._replace(buffers=memory[last].buffers + hidden)
        return memory

    @cached_property
    def teacher(self) -> "Plan | None":
        """Of its forward passes, which run ahead of each step."""
        case, model = self.case, self.case.model.teacher
        if model is None:
            return None
        config, degrees = (
            frozen_config(case.config, model.blueprint.config),
            frozen_degrees(case.degrees, model.blueprint),
        )
        microbatch = scaled_costs(model, config, degrees, case.hardware.device)
        return Plan(Case(model, case.hardware, config, degrees, case.ranks_per_node, microbatch))

    @property
    def fullest(self) -> Memory:
        return max(self.memory, key=sum)

    @cached_property
    def peak_bytes(self) -> int:
        return round(sum(self.fullest))

    @property
    def capacity_bytes(self) -> int:
        return self.case.hardware.capacity(self.case.ranks_per_node)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.capacity_bytes

    @cached_property
    def seconds(self) -> Seconds:
        seconds = step_seconds(self.case)
        if self.teacher:
            theirs, waits = self.teacher.seconds, Counter(seconds.communication)
            waits.update(theirs.communication)
            return Seconds(
                seconds.compute + theirs.compute, dict(waits), seconds.bubble + theirs.bubble, seconds.optimizer
            )
        return seconds

    @cached_property
    def sent_bytes(self) -> dict[str, int]:
        """What the mean rank sends in a step, by group."""
        case, sent = self.case, defaultdict[str, float](float)
        for load in case.loads:
            for transfer in rank_transfers(case, load):
                times = case.layout.microbatches if transfer.each_microbatch else 1
                sent[transfer.kind] += transfer.sent_bytes * times
        totals = Counter({kind: round(total / len(case.loads)) for kind, total in sent.items()})
        totals.update(self.teacher.sent_bytes if self.teacher else {})
        return dict(totals)

    @property
    def tokens_per_second(self) -> float:
        config = self.case.config
        return (
            config.train.global_batch
            * self.case.model.objective.rows_per_example
            * self.case.model.tokens
            / self.seconds.total
        )

    @property
    def mfu(self) -> float | None:
        case = self.case
        peak = case.hardware.peak_flops(getattr(torch, case.layout.dtype), case.ranks_per_node)
        flops = case.model.flops_per_token
        return peak and flops and self.tokens_per_second * flops / (peak * case.degrees.world)

    def document(self) -> dict[str, Any]:
        """Everything, as plain JSON."""
        case, seconds = self.case, self.seconds
        stages = [
            {"layers": [[span.start, span.stop] for span in load.layers], "peak_memory_bytes": round(sum(memory))}
            | {"memory_bytes": _rounded(memory)}
            for load, memory in zip(case.loads, self.memory, strict=True)
        ]
        groups = {
            kind: {"ranks": case.link(kind).ranks, "link": case.link(kind).name, "bytes_per_step": sent}
            | {"exposed_seconds": seconds.communication.get(kind, 0.0)}
            for kind, sent in self.sent_bytes.items()
        }
        return {
            "world": case.degrees.world,
            "degrees": asdict(case.degrees),
            "ranks_per_node": case.ranks_per_node,
            "hardware": asdict(case.hardware),
            "parameters": case.model.parameters,
            "microbatches": case.layout.microbatches,
            "fits": self.fits,
            "peak_memory_bytes": self.peak_bytes,
            "capacity_bytes": self.capacity_bytes,
            "memory_bytes": _rounded(self.fullest),
            "stages": stages,
            "groups": groups,
            "bubble": seconds.bubble / seconds.total,
            "step_seconds": seconds.total,
            "seconds": seconds._asdict() | {"communication": sum(seconds.communication.values())},
            "tokens_per_second": self.tokens_per_second,
            "mfu": self.mfu,
        }


def _rounded(memory: Memory) -> dict[str, int]:
    return {part: round(size) for part, size in memory._asdict().items()}
