"""How wrong `launch plan` is: `python benchmarks/plan_accuracy.py [WORD...]` prints what docs/planning.md sums up.

Each layout trains for a few steps on CPU ranks. Its `peak_memory_bytes`, and the bytes counted at its collectives,
are held against the plan. Words choose the cases that contain all of them. Exits 1 if a bound is missed.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from launcher.cluster import run_ranks, warm_up
from launcher.config import compose
from launcher.hardware import find_hardware
from launcher.planning.model import Model
from launcher.planning.plan import find_nodes, make_plan
from launcher.training.loop import train

MEMORY_BOUND, TRAFFIC_BOUND = 0.10, 0.02
# A group that sends less than this carries only the step's metrics.
LEAST_BYTES = 1000
COMMON = "data.seq_len=128 train.steps=3 checkpoint.enabled=false model.pretrained=false model.tokenizer=bytes"
SIZES = "hidden_size=512 num_hidden_layers=8 num_attention_heads=8 num_key_value_heads=4 vocab_size=8192"
MODELS = {
    "Llama": ("model=tiny", f"{SIZES} intermediate_size=1536"),
    "GPT-2": (
        "model=gpt2",
        "n_embd=512 n_layer=8 n_head=8 vocab_size=8192 attn_pdrop=0.0 resid_pdrop=0.0 embd_pdrop=0.0",
    ),
    "Mixtral": ("model=tiny_moe", f"{SIZES} num_hidden_layers=4 intermediate_size=512"),
    "Qwen3": ("model=tiny model.type=qwen3", f"{SIZES} intermediate_size=1536 head_dim=64 tie_word_embeddings=true"),
}
# A key with no section is in `parallel`. `batch` is the global batch and the microbatch.
CASES = [
    ("Llama", "dp=1 batch=2/2"),
    ("Llama", "dp=2 batch=4/1"),
    ("Llama", "mp=2 batch=2/2"),
    ("Llama", "mp=2 sequence_parallel=true train.recompute=true batch=2/2"),
    ("Llama", "sharding=2 batch=4/1"),
    ("Llama", "sharding=2 sharding_stage=2 batch=4/1"),
    ("Llama", "sharding=2 sharding_stage=3 batch=4/2"),
    ("Llama", "pp=2 batch=4/1"),
    ("Llama", "pp=2 schedule=gpipe batch=4/1"),
    ("Llama", "pp=2 schedule=zero_bubble batch=4/1"),
    ("Llama", "sep=2 batch=2/2"),
    ("Llama", "cp=2 batch=2/2"),
    ("Llama", "dp=2 sharding=2 sharding_stage=3 batch=4/1"),
    ("Llama", "engine=deepspeed sharding=2 sharding_stage=2 batch=4/1"),
    ("GPT-2", "dp=2 offload=true batch=2/1"),
    ("GPT-2", "mp=2 pp=2 batch=4/1"),
    ("GPT-2", "pp=2 schedule=interleaved batch=4/1"),
    ("GPT-2", "sharding=2 sharding_stage=3 train.recompute=true batch=4/1"),
    ("GPT-2", "engine=deepspeed sharding=2 sharding_stage=1 batch=4/1"),
    ("Mixtral", "ep=2 batch=4/1"),
    ("Mixtral", "mp=2 batch=2/2"),
    ("Mixtral", "ep=2 mp=2 sharding=2 sequence_parallel=true batch=4/2"),
    ("Mixtral", "engine=deepspeed sharding=2 sharding_stage=3 batch=4/1"),
    ("Qwen3", "pp=2 schedule=dualpipe batch=4/1"),
    ("Qwen3", "cp=2 sep=2 batch=2/2"),
    ("Qwen3", "pp=2 sharding=2 sharding_stage=2 batch=8/1"),
]


def overrides_of(family, layout):
    preset, sizes = MODELS[family]
    *words, batch = layout.split()
    whole, micro = batch.removeprefix("batch=").split("/")
    return [
        *f"{preset} {COMMON} train.global_batch={whole} train.micro_batch={micro}".split(),
        "profile.intercept=true",
        *(f"model.config.{size}" for size in sizes.split()),
        *(word if "." in word or word.startswith("engine") else f"parallel.{word}" for word in words),
    ]


def plan_of(config):
    return make_plan(config, find_nodes(config, find_hardware(config)), Model(config))


def measure(config, ranks):
    """The peak memory, and what the mean rank sends on each group."""
    with tempfile.TemporaryDirectory() as folder:
        config.run.dir = folder
        metrics = run_ranks(lambda placement: train(config, placement), ranks=ranks, log_dir=Path(folder))[0]
        sent = [rank["sent_bytes"] for rank in json.loads(Path(folder, "ranks.jsonl").read_text())["ranks"]]
    return metrics["peak_memory_bytes"], {kind: fmean(one.get(kind, 0) for one in sent) for kind in set().union(*sent)}


def traffic_errors(planned, counted):
    kinds = [
        kind for kind in sorted({*planned, *counted}) if max(planned.get(kind, 0), counted.get(kind, 0)) > LEAST_BYTES
    ]
    return {kind: planned.get(kind, 0) / max(1, counted.get(kind, 0)) - 1 for kind in kinds}


def main(words):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    warm_up()
    print(
        "| Model | Layout | Planned MiB | Measured MiB | Error | Error of the bytes sent |\n|---|---|--:|--:|--:|---|"
    )
    memory, traffic = [], [0.0]
    for family, layout in CASES:
        if all(word in f"{family} {layout}" for word in words):
            config = compose(overrides_of(family, layout))
            plan = plan_of(config)
            peak, counted = measure(config, plan.case.degrees.world)
            errors = traffic_errors(plan.sent_bytes, counted)
            memory.append(plan.peak_bytes / peak - 1)
            traffic += errors.values()
            sent = ", ".join(f"{kind} {error:+.1%}" for kind, error in errors.items())
            sizes = f"{plan.peak_bytes / 2**20:.0f} | {peak / 2**20:.0f}"
            print(f"| {family} | `{layout}` | {sizes} | {memory[-1]:+.1%} | {sent} |", flush=True)
    worst_memory, worst_traffic = max(map(abs, memory)), max(map(abs, traffic))
    print(f"\nworst of {len(memory)} layouts: memory {worst_memory:.1%}, bytes {worst_traffic:.1%}")
    return int(worst_memory > MEMORY_BOUND or worst_traffic > TRAFFIC_BOUND)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
