"""How wrong `launch plan` is: `python -m benchmarks.plan_accuracy [WORD...]` prints what docs/planning.md sums up.

Each layout trains for a few steps through `launch`, on gloo. The memory's error is that of the part which is predicted,
without the constant for Python and torch. The bytes are those that Linux counts on the loopback interface, so nothing
else may use that meanwhile. Words choose the cases that contain all of them. Exits 1 if a bound is missed.
"""

import io
import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import torch.distributed as dist

from launcher import Callback
from launcher.cli.main import main as launch
from launcher.config import compose
from launcher.hardware import find_hardware
from launcher.planning.model import Model
from launcher.planning.plan import find_nodes, make_plan
from launcher.run.folder import read_metrics

MEMORY_BOUND, TRAFFIC_BOUND = 0.10, 0.02
COMMON = (
    "data.seq_len=128 train.steps=3 checkpoint.enabled=false model.pretrained=false model.tokenizer=bytes "
    "cluster.device=cpu cluster.backend=gloo"
)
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
        *(f"model.config.{size}" for size in sizes.split()),
        *(word if "." in word or word.startswith("engine") else f"parallel.{word}" for word in words),
    ]


class LoopbackBytes(Callback):
    """Logs what the interface has carried so far, while all ranks stand still."""

    def on_step(self, trainer, metrics):
        dist.barrier(trainer.groups.control)
        metrics["loopback_bytes"] = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        dist.barrier(trainer.groups.control)


def plan_of(config):
    return make_plan(config, find_nodes(config, find_hardware(config)), Model(config))


def measure(overrides):
    """The peak memory, and what all ranks send in the second step. The first sets up, and the third is profiled."""
    counter = "callbacks.bytes._target_=benchmarks.plan_accuracy.LoopbackBytes"
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()) as said,
    ):
        if launch([*overrides, counter, f"run.dir={folder}"]):
            raise RuntimeError(said.getvalue())
        first, second, last = read_metrics(Path(folder))
    return last["peak_memory_bytes"], second["loopback_bytes"] - first["loopback_bytes"]


def main(words):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print("| Model | Layout | Planned MiB | Measured MiB | Error | Planned MB sent | Counted | Error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    memory, traffic = [], []
    for family, layout in CASES:
        if all(word in f"{family} {layout}" for word in words):
            overrides = overrides_of(family, layout)
            plan = plan_of(compose(overrides))
            peak, counted = measure(overrides)
            planned_mib, measured_mib = (
                size / 2**20 - plan.case.hardware.runtime_mib for size in (plan.peak_bytes, peak)
            )
            sent = sum(plan.sent_bytes.values()) * plan.case.degrees.world
            memory.append(planned_mib / measured_mib - 1)
            traffic.append(sent / counted - 1 if plan.case.degrees.world > 1 else 0.0)
            cells = [f"{planned_mib:.0f}", f"{measured_mib:.0f}", f"{memory[-1]:+.1%}"]
            cells += [f"{sent / 1e6:.1f}", f"{counted / 1e6:.1f}", f"{traffic[-1]:+.1%}"]
            print(f"| {family} | `{layout}` | {' | '.join(cells)} |", flush=True)
    worst_memory, worst_traffic = max(map(abs, memory)), max(map(abs, traffic))
    print(f"\nworst of {len(memory)} layouts: memory {worst_memory:.1%}, bytes {worst_traffic:.1%}")
    return int(worst_memory > MEMORY_BOUND or worst_traffic > TRAFFIC_BOUND)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
