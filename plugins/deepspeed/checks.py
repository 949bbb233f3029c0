"""What DeepSpeed cannot train exactly, and what it needs of a machine."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import Config, Problem
from launcher.toolkit import Degrees, compute_dtype, parents, stays_fp32

if TYPE_CHECKING:
    from launcher import Blueprint


INSTALL = "pip install 'parallel-launcher[deepspeed]'"


def degree_problems(degrees: Degrees, stage: int) -> Iterator[Problem]:
    nearest = f"parallel.dp=1 parallel.pp=1 parallel.ep=1 parallel.sharding={degrees.size('dp', 'pp', 'sharding')}"
    for axis, what in (("pp", "pipelines"), ("ep", "expert parallelism")):
        if degrees.size(axis) > 1:
            yield Problem(f"parallel.{axis}", f"engine=deepspeed has no {what}", f"use engine=torch, or {nearest}")
    if degrees.dp > 1 and degrees.sharding > 1 and stage < 3:
        cause = f"DeepSpeed has no hybrid of dp={degrees.dp} and sharding={degrees.sharding} at ZeRO stage {stage}"
        yield Problem("parallel.dp", cause, f"use engine=torch, or parallel.sharding_stage=3, or {nearest}")


def model_problems(blueprint: Blueprint, config: Config, degrees: Degrees) -> Iterator[Problem]:
    from launcher.toolkit.runtime import device_type

    on_cpu = config.cluster.name == "local" and device_type(config.cluster) == "cpu"
    if on_cpu and config.train.precision == "fp16":
        yield Problem("train.precision", "DeepSpeed runs fp16 on GPUs only", "use bf16, or engine=torch")
    dtype = compute_dtype(config.train.precision, "cpu" if on_cpu else "cuda")
    if kept := [
        name for name, cut in blueprint.plan.tensors.items() if stays_fp32(cut, dtype) and not cut.get("buffer")
    ]:
        cause = f"the model's class keeps {kept[0]} in fp32, and DeepSpeed gives all parameters one type"
        yield Problem("engine", cause, "use engine=torch, or train.precision=fp32")
    if degrees.world > 1 and (uneven := _unevenly_used(blueprint)):
        cause = f"DeepSpeed needs every rank to use the same parameters, and not every sample uses {uneven}"
        yield Problem("engine", cause, "use engine=torch")
    gathers = config.parallel.sharding_stage == 3 and degrees.size("dp", "sharding") > 1
    if gathers and config.data.pack and blueprint.plan.mixers:
        cause = (
            f"{blueprint.plan.mixers[0].name} runs once for each document, and ranks with different numbers of them "
            "would not meet in the gathers of DeepSpeed's stage 3"
        )
        yield Problem("engine", cause, "use engine=torch, or parallel.sharding_stage=2, or data.pack=false")


def _unevenly_used(blueprint: Blueprint) -> str | None:
    if blueprint.reads_images:
        return "the tower, which a row with no image skips"
    if blueprint.parts.routed:
        return f"all of {blueprint.parts.routed[0]}"
    trained = (name for name in blueprint.shapes if name not in blueprint.frozen and name not in blueprint.buffers)
    used = blueprint.trace.sources(blueprint.trace.logits)
    # The trace shows no adapters. A target is a module, or else a weight of stacked experts.
    adapted = {name if name in blueprint.trace.calls else name.rpartition(".")[0] for name in blueprint.adapted}
    return next((name for name in trained if name not in used and not adapted.intersection(parents(name))), None)


def diagnoses(config: Config, is_wanted: bool) -> Iterator[tuple[str, str, str]]:
    try:
        yield "ok", f"DeepSpeed {metadata.version('deepspeed')}", ""
    except metadata.PackageNotFoundError:
        yield (
            ("error", "not installed", INSTALL)
            if is_wanted
            else ("ok", "not installed; only engine=deepspeed needs it", "")
        )
        return
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if config.engine.compile_ops and (missing := [n for n in ("c++", "ninja") if not shutil.which(n, path=path)]):
        yield "error", f"engine.compile_ops needs {' and '.join(missing)}", "install it, or leave the key out"
    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions")
    for lock in (*builds.glob("*/lock"), *builds.glob("*/*/lock")):
        yield "warning", f"{lock} makes the next compile wait for ever", "delete it, unless a compile is running"
