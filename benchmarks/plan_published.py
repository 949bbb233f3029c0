"""`launch plan` against published runs: `python benchmarks/plan_published.py` prints the table of docs/planning.md.

The figures are from Table 4 of "The Llama 3 Herd of Models" (arXiv 2407.21783), and from two versions of torchtitan's
performance page: the one for 64 A100s, and the one of December 2024 for H100s. Exits 1 if a run is said not to fit.
"""

import sys
from dataclasses import dataclass

from launcher.config import compose
from launcher.hardware import find_hardware
from launcher.planning.model import Model
from launcher.planning.plan import find_nodes, make_plan

# torchtitan's H100s have 96 GB at 2.4 TB/s, of which the presets' 85% is taken.
TITAN_H100 = "hardware=h100 hardware.memory_gib=95 hardware.memory_gbps=2040"
ZERO_3 = "parallel.sharding_stage=3"
SELECTIVE = "train.recompute=selective"
TENSOR = "parallel.mp=8 parallel.sequence_parallel=true"
# Eight stages a rank would need 128 layers.
PAPER = (
    f"model=llama3_405b hardware=h100 {TENSOR} parallel.pp=16 parallel.schedule=interleaved "
    "parallel.stages_per_rank=7 train.recompute=true"
)


@dataclass
class Published:
    name: str
    overrides: str
    tokens_per_second: float | None = None
    """Of one GPU."""
    tflops: float | None = None
    gib: float | None = None


RUNS = [
    Published(
        "405B, 8,192 H100", f"{PAPER} cluster.nodes=1024 parallel.sharding=64 train.global_batch=2048", tflops=430
    ),
    Published(
        "405B, 16,384 H100", f"{PAPER} cluster.nodes=2048 parallel.sharding=128 train.global_batch=2048", tflops=400
    ),
    Published(
        "405B, 16,384 H100, 131,072 tokens",
        f"{PAPER} cluster.nodes=2048 parallel.sharding=128 parallel.cp=16 train.global_batch=128 data.seq_len=131072",
        tflops=380,
    ),
    Published(
        "8B, 64 A100",
        f"model=llama3_8b hardware=a100 cluster.nodes=8 parallel.sharding=64 {ZERO_3} train.global_batch=64 "
        f"{SELECTIVE}",
        2973,
    ),
    Published(
        "70B, 64 A100",
        f"model=llama3_70b hardware=a100 cluster.nodes=8 parallel.sharding=64 {ZERO_3} train.global_batch=64 "
        "train.recompute=true",
        331,
    ),
    Published(
        "8B, 8 H100",
        f"model=llama3_8b {TITAN_H100} parallel.sharding=8 {ZERO_3} train.global_batch=16 {SELECTIVE}",
        5762,
        gib=82.4,
    ),
    Published(
        "8B, 128 H100",
        f"model=llama3_8b {TITAN_H100} cluster.nodes=16 parallel.sharding=128 {ZERO_3} train.global_batch=256 "
        f"{SELECTIVE}",
        5605,
        gib=67.0,
    ),
    Published(
        "70B, 256 H100",
        f"model=llama3_70b {TITAN_H100} cluster.nodes=32 parallel.sharding=32 {ZERO_3} {TENSOR} train.global_batch=512 "
        "train.micro_batch=16 train.recompute=true train.compile=true",
        829,
        gib=71.9,
    ),
]


def main():
    print(
        "| Run | Fits | Planned peak | Published | Planned speed | Published | Error |\n|---|---|--:|--:|--:|--:|--:|"
    )
    blueprints, all_fit = {}, True
    for run in RUNS:
        config = compose(["data.seq_len=8192", *run.overrides.split()])
        model = Model(config, blueprints.get(config.model.name))
        blueprints[config.model.name] = model.blueprint
        plan = make_plan(config, find_nodes(config, find_hardware(config)), model)
        speed, unit = plan.tokens_per_second / plan.case.degrees.world, "tokens/s"
        if run.tflops:
            speed, unit = speed * model.flops_per_token / 1e12, "TFLOP/s"
        theirs, all_fit = run.tflops or run.tokens_per_second, all_fit and plan.fits
        memory = f"{plan.peak_bytes / 2**30:.1f} GiB | {f'{run.gib} GiB' if run.gib else ''}"
        speeds = f"{speed:,.0f} {unit} | {theirs:,} | {speed / theirs - 1:+.0%}"
        print(f"| {run.name} | {'yes' if plan.fits else 'no'} | {memory} | {speeds} |", flush=True)
    return int(not all_fit)


if __name__ == "__main__":
    sys.exit(main())
