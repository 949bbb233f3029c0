"""What sep, cp and ep save: a rank's activation memory at 8,192 tokens, and its expert state, over one rank's.

    python -m benchmarks.splitting

Activation memory is how far the resident set rises above its resting size during the second step (Linux only).
"""

import ctypes
import re
import sys
from collections.abc import Callable
from pathlib import Path

from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.config import Config, compose
from launcher.placement import Placement
from launcher.topology import resolve_degrees
from launcher.training.trainer import Trainer, group_kinds

LONG = "data.seq_len=8192 train.global_batch=1 model.config.hidden_size=256 model.config.intermediate_size=704"
# Three gated delta nets and one attention, in the proportions of Qwen3.5-9B.
_HYBRID_SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 256}
_HYBRID_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
_HYBRID_SIZES |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_HYBRID_SIZES |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
HYBRID = "data.seq_len=8192 train.global_batch=1 model=hf model.type=qwen3_5_text model.tokenizer=bytes " + " ".join(
    f"model.config.{key}={value}" for key, value in _HYBRID_SIZES.items()
)
_M_MMAP_THRESHOLD = -3


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def free_at_once() -> None:
    """Make freed tensors leave the resident set at once."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)


def activation_bytes(trainer: Trainer) -> int:
    free_at_once()
    trainer.train_step()
    Path("/proc/self/clear_refs").write_text("5")
    resting = resident("VmRSS")
    trainer.train_step()
    return resident("VmHWM") - resting


def expert_bytes(trainer: Trainer) -> int:
    trainer.train_step()
    return sum(tensor.nbytes for _, shard, tensor in trainer.state() if ".experts." in shard.name)


def on_rank(placement: Placement, config: Config, measure: Callable[[Trainer], int]) -> int:
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel))) as groups:
        trainer = Trainer(config, groups)
        trainer.fill_weights()
        return measure(trainer)


def main() -> None:
    from benchmarks import splitting  # Ranks find functions by module, and do not run this one as a script.

    experts = "model=tiny_moe train.global_batch=8"
    cases = {
        "llama": (splitting.activation_bytes, LONG, ["cp=4", "sep=4"]),
        "qwen3_5": (splitting.activation_bytes, HYBRID, ["cp=4", "sep=4"]),
        "experts": (splitting.expert_bytes, experts, ["ep=2", "ep=4", "ep=8"]),
    }
    for name in sys.argv[1:] or cases:
        measure, common, layouts = cases[name]
        sizes = {}
        for layout in ("dp=1", *layouts):
            config = compose([*common.split(), f"parallel.{layout}", "cluster.device=cpu"])
            sizes[layout] = max(
                run_ranks(splitting.on_rank, config, measure, ranks=resolve_degrees(config.parallel).world)
            )
            print(f"{name:9}{layout:6}{sizes[layout] / 2**20:8.1f} MiB{sizes[layout] / sizes['dp=1']:7.3f}")


if __name__ == "__main__":
    main()
