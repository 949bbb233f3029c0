"""What a launch makes of the plan: what an `auto` must be for the run to fit, and a run that cannot."""

from __future__ import annotations

import logging
from math import prod
from typing import TYPE_CHECKING

from launcher.cluster.launch import Launch, Learnt
from launcher.cluster.sites.base import Site
from launcher.config import Config, tasks
from launcher.config.changes import changed, value_of
from launcher.errors import Problem, RequestError
from launcher.objectives.base import objective_class
from launcher.start.nodes import hardware_of
from launcher.topology.axes import LAYER_AXIS

if TYPE_CHECKING:
    from launcher.hardware import Hardware
    from launcher.models.blueprint import Blueprint
    from launcher.planning.plan import Plan

_log = logging.getLogger(__name__)
# A plan this far over the limit is wrong by more than the planner's error and all that compiled layers save.
_PLAINLY_TOO_LARGE = 1.25
_SAMPLED_ROWS, _SAMPLED_TOKENS = 256, 2**25


def check_fit(launch: Launch, blueprint: Blueprint, site: Site) -> Learnt:
    """Settle each `auto` that depends on memory. Warn of a run that may not fit, and refuse one that plainly cannot.

    A run that is far from the limit is not planned at all, so that small ones start no later.
    """
    config = launch.config
    if (hardware := _hardware_to_fit(launch, site)) is None:
        return {}
    generous = _generous_bytes(config, blueprint) + hardware.runtime_mib * 2**20
    if generous < hardware.capacity(launch.ranks_per_node) and not config.objective.teacher:
        return {}
    from launcher.planning.advice import quietly, remedies
    from launcher.planning.model import Model
    from launcher.planning.plan import Nodes, make_plan
    from launcher.planning.text import remedy_lines, verdict

    try:
        with quietly():
            nodes = Nodes(hardware, launch.topology().world, launch.ranks_per_node)
            plan = make_plan(config, nodes, Model(config, blueprint))
            is_hopeless = not config.run.force and _is_hopeless(plan)
        advice = [] if plan.fits else remedy_lines(plan, remedies(plan))
    except Exception as error:  # A model that cannot be planned can still be trained.
        _log.info("not checked whether the run fits: %s", str(error).partition("\n")[0])
        return {}
    for key, value in plan.fallback.items():
        _log.info("%s=auto takes %s ranks, since the run does not fit on fewer", key, value)
    if hardware.device == "cpu" and not site.has_devices() and not config.hardware.memory_gib:
        return plan.fallback  # The memory is the job's, and the site's own check says how to ask for more.
    finding = f"by `launch plan`, on {hardware.name} this run {verdict(plan)}"
    if is_hopeless:
        otherwise = "if your devices are others, name them with hardware=; to start anyway, add run.force=true"
        raise RequestError(Problem("parallel", finding, "\n  ".join([*advice, otherwise])))
    if advice:
        _log.warning("%s\n  %s", finding, "\n  ".join(advice))
    return plan.fallback


def _hardware_to_fit(launch: Launch, site: Site) -> Hardware | None:
    """None for CPU nodes whose memory nobody has named."""
    import torch

    from launcher.comm.device import device_type
    from launcher.hardware import find_hardware

    config = launch.config
    if site.has_devices() and device_type(config.cluster) == "cpu":
        return find_hardware(config, torch.device("cpu"))
    hardware = hardware_of(site, config, launch.ranks_per_node)
    is_known = hardware.device == "cuda" or config.hardware.memory_gib or site.node_request(config).memory_bytes
    return hardware if is_known else None


def _is_hopeless(plan: Plan) -> bool:
    """A plan is for full rows, and padding takes no memory. So what counts is a row that the data is seen to have."""
    from launcher.data import open_dataset
    from launcher.planning.model import Model
    from launcher.planning.plan import Nodes, make_plan

    case, blueprint = plan.case, plan.case.model.blueprint
    if plan.peak_bytes <= _PLAINLY_TOO_LARGE * plan.capacity_bytes:
        return False
    longest = 2  # A script makes its own rows.
    if not case.config.script:
        rows = max(1, min(_SAMPLED_ROWS, _SAMPLED_TOKENS // case.config.data.seq_len))
        longest = max(2, int(open_dataset(case.config, blueprint.vocab_size).take(0, rows).lengths.max()))
    if (
        blueprint.plan.reads_tokens
        and blueprint.task not in tasks.ENCODER_DECODERS
        and longest < case.config.data.seq_len
    ):
        config = changed(case.config, {"data.seq_len": longest})
        plan = make_plan(
            config, Nodes(case.hardware, case.degrees.world, case.ranks_per_node), Model(config, blueprint)
        )
    return plan.peak_bytes > _PLAINLY_TOO_LARGE * plan.capacity_bytes


def _generous_bytes(config: Config, blueprint: Blueprint) -> int:
    """More than any layout needs: the whole model and the whole batch on one rank, with unfused attention."""
    trace, length = blueprint.trace, config.data.seq_len
    outputs = [call.output for calls in trace.calls.values() for call in calls if getattr(call.output, "ndim", 0)]
    # A tower has more patches than the row has tokens.
    tokens = blueprint.tokens_in_trace or length
    widths = sum(max(output.shape[-1], output.numel() // tokens) for output in outputs)
    scores = sum(call.query.shape[1] for call in trace.attention.values()) * length
    is_pipeline = value_of(config, f"parallel.{LAYER_AXIS}") > 1
    rows = config.train.global_batch if is_pipeline else config.train.micro_batch
    rows *= objective_class(config.objective).rows_per_example
    return 40 * sum(map(prod, blueprint.shapes.values())) + 16 * rows * length * (widths + scores)
