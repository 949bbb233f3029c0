"""Our step time over that of the best peer, on two CPU ranks of one thread.

    python -m benchmarks.step_time [--model 40m|smollm2_135m] [--rounds N] [CASE ...]

All contenders of a case live in the same two processes and take turns step by step, from the same weights on the
same samples. A ratio is taken within each round; the table gives its median and range.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import transformers

from benchmarks import peers
from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.config import Config, compose
from launcher.placement import Placement
from launcher.topology import resolve_degrees
from launcher.training.trainer import Trainer, group_kinds

TOKENS, WARM_UP = 256, 1
LLAMA_40M = transformers.LlamaConfig(
    vocab_size=16384,
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=8,
    num_attention_heads=8,
    num_key_value_heads=4,
)
Contenders = dict[str, Callable[[peers.Work], peers.Step]]


def _sharded(stage: int) -> Contenders:
    return {"FSDP2": partial(peers.fsdp, stage=stage), f"ZeRO-{stage}": partial(peers.zero, stage=stage)}


# Our overrides, the rows of a step, and the peers.
CASES: dict[str, tuple[str, int, Contenders]] = {
    "dp": ("dp=2", 4, {"DDP": peers.ddp}),
    "stage1": ("sharding=2 sharding_stage=1", 4, _sharded(1) | {"DDP+ZRO": partial(peers.ddp, shard_optimizer=True)}),
    "stage2": ("sharding=2 sharding_stage=2", 4, _sharded(2)),
    "stage3": ("sharding=2 sharding_stage=3", 4, _sharded(3)),
    "mp": ("mp=2", 4, {"DTensor": peers.dtensor}),
    "pp": ("pp=2", 8, {"pipelining": peers.pipeline}),
}
# Stock torch cannot cut 9 heads in two, or tie an embedding across stages.
NO_PEER = {"smollm2_135m": ("mp", "pp")}


def race(placement: Placement, config: Config, contenders: Contenders, batches: torch.Tensor) -> dict[str, list[float]]:
    """Seconds of each contender's steps. Raises if a peer's loss differs from ours."""
    torch.set_num_threads(1)
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel))) as groups:
        trainer = Trainer(config, groups)
        trainer.fill_weights()
        work = peers.Work(config.model.path or "", config.train.global_batch)
        steps = {name: make(work) for name, make in (contenders | {"floor": peers.floor}).items()}
        steps["ours"] = lambda batch: trainer.train_step()["loss"]
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for number, batch in enumerate(batches):
            losses = {}
            for name in list(steps)[:: 1 if number % 2 else -1]:
                dist.barrier()
                started = time.perf_counter()
                losses[name] = steps[name](batch)
                dist.barrier()
                seconds[name].append(time.perf_counter() - started)
            if not all(math.isclose(losses[name], losses["ours"], rel_tol=1e-3) for name in contenders):
                raise AssertionError(f"the losses of step {number + 1} differ: {losses}")
        return {name: times[WARM_UP:] for name, times in seconds.items()}


def prepare(model: str, folder: Path, steps: int, rows: int, tokens: int) -> tuple[list[str], torch.Tensor]:
    """Our overrides for a model and random rows, and those rows as [steps, rows, tokens]."""
    path = "HuggingFaceTB/SmolLM2-135M" if model == "smollm2_135m" else folder / "model"
    if isinstance(path, Path) and not path.exists():
        transformers.LlamaForCausalLM(LLAMA_40M).save_pretrained(path)
    batches = torch.randint(LLAMA_40M.vocab_size, (steps, rows, tokens), generator=torch.Generator().manual_seed(0))
    data = folder / f"rows_{rows}.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in batches.flatten(0, 1).tolist()))
    overrides = (
        f"model=hf model.path={path} data=tokens data.path={data} data.cache_dir={folder} data.shuffle=false "
        f"data.seq_len={tokens} train.global_batch={rows} optim.lr={peers.LR} cluster.device=cpu"
    )
    return overrides.split(), batches


def _spread(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    from benchmarks import step_time  # Ranks find functions by module, and do not run this one as a script.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--model", choices=["40m", "smollm2_135m"], default="40m")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print("| Layout | Ours, s | Peers, s | Over the best peer | Over the floor |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case in flags.cases:
            layout, rows, contenders = CASES[case]
            contenders = {} if case in NO_PEER.get(flags.model, ()) else contenders
            overrides, batches = prepare(flags.model, Path(folder), WARM_UP + flags.rounds, rows, TOKENS)
            config = compose([*overrides, *(f"parallel.{item}" for item in layout.split())])
            times = run_ranks(step_time.race, config, contenders, batches, ranks=2, log_dir=Path(folder))[0]
            ranked = sorted(contenders, key=lambda name: median(times[name]))
            others = ", ".join(f"{name} {median(times[name]):.2f}" for name in ranked)
            best = _spread(times["ours"], times[ranked[0]]) if ranked else "no peer runs it"
            floor = _spread(times["ours"], times["floor"])
            print(f"| `{layout}` | {median(times['ours']):.2f} | {others} | {best} | {floor} |", flush=True)


if __name__ == "__main__":
    main()
