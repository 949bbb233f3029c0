"""What packing, leaving padding out, and selective recomputation save, and exact dropout costs, on one CPU thread.

    python -m benchmarks.savings [--rounds N] [packing] [padding] [selective] [dropout]

The variants of a case live in one process and take turns step by step. For memory each has a process of its own.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch

from benchmarks.splitting import free_at_once, on_rank, resident
from benchmarks.workload import prepare, spread
from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.config import Config, compose
from launcher.placement import Placement
from launcher.training.trainer import Trainer

WARM_UP = 2
WIDTH_128 = "model=tiny model.config.hidden_size=128 model.config.intermediate_size=352 cluster.device=cpu"


def take_turns(placement: Placement, configs: list[Config], rounds: int) -> list[list[float]]:
    torch.set_num_threads(1)
    with connect(configs[0], placement, []) as groups:
        trainers = [Trainer(config, groups) for config in configs]
        seconds: list[list[float]] = [[] for _ in configs]
        for trainer in trainers:
            trainer.fill_weights()
        for _ in range(WARM_UP + rounds):
            for trainer, times in zip(trainers, seconds, strict=True):
                started = time.perf_counter()
                trainer.train_step()
                times.append(time.perf_counter() - started)
        return [times[WARM_UP:] for times in seconds]


def peak_bytes(trainer: Trainer) -> int:
    return int([trainer.train_step() for _ in range(2)][-1]["peak_memory_bytes"])


def kept_bytes(trainer: Trainer) -> int:
    """How far the resident set rises from the first layer's start to the last one's end."""
    free_at_once()
    trainer.train_step()
    sizes = []
    trainer.job.layers[0].register_forward_pre_hook(lambda *_: sizes.append(resident("VmRSS")))
    trainer.job.layers[-1].register_forward_hook(lambda *_: sizes.append(resident("VmRSS")))
    trainer.train_step()
    return sizes[1] - sizes[0]


class Cases:
    def __init__(self, folder: Path, rounds: int) -> None:
        from benchmarks import savings  # Ranks find functions by module, and do not run this one as a script.

        self._folder, self._rounds, self._module = folder, rounds, savings

    def packing(self) -> Iterator[str]:
        common = f"{WIDTH_128} data.seq_len=8192 train.global_batch=1"
        configs = [self._rows(f"{common} data.pack=true", 64, 128), self._rows(common, 1, 8192)]
        what = "64 packed documents, over one of 8,192 tokens"
        yield self._times(f"{what}: step", *configs)
        yield self._memory(f"{what}: peak memory", self._module.peak_bytes, *configs)

    def padding(self) -> Iterator[str]:
        configs = [self._rows(f"{WIDTH_128} data.seq_len={length}", 16, 128) for length in (2048, 128)]
        yield self._times("Rows of 128 tokens at `data.seq_len=2048`, over the same at 128: step", *configs)

    def selective(self) -> Iterator[str]:
        overrides, _ = prepare("40m", self._folder, WARM_UP + self._rounds, 1, 512)
        none, selective, full = (compose([*overrides, f"train.recompute={how}"]) for how in (False, "selective", True))
        yield self._times("`train.recompute=selective` over `true`: step", selective, full)
        yield self._memory(
            "`train.recompute=selective` over `false`: activations", self._module.kept_bytes, selective, none
        )

    def dropout(self) -> Iterator[str]:
        # With a small vocabulary, the head does not hide what the layers cost.
        gpt2 = (
            "model=gpt2 model.pretrained=false model.tokenizer=bytes model.config.vocab_size=256 model.config.n_layer=2"
        )
        cases = {
            "GPT-2's layers without attention dropout": f"{gpt2} model.config.attn_pdrop=0.0",
            "LoRA's dropout at width 128": f"{WIDTH_128} model.lora.r=8 model.lora.dropout=0.1",
            "GPT-2's layers with attention dropout": gpt2,
        }
        for what, words in cases.items():
            common = f"{words} data.seq_len=1024 train.global_batch=1 train.steps=1000 cluster.device=cpu"
            configs = [self._rows(f"{common} train.dropout={mode}", 4, 1024) for mode in ("exact", "fast")]
            yield self._times(f"{what}, `exact` over `fast`: step", *configs)

    def _rows(self, words: str, count: int, length: int) -> Config:
        path = self._folder / f"{count}_{length}.jsonl"
        rows = torch.randint(256, (count, length), generator=torch.Generator().manual_seed(0))
        path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
        return compose([*words.split(), "data=tokens", f"data.path={path}", f"data.cache_dir={self._folder}"])

    def _times(self, what: str, *configs: Config) -> str:
        ours, other = run_ranks(self._module.take_turns, list(configs), self._rounds, ranks=1)[0]
        return f"| {what} | {median(ours):.2f} s | {median(other):.2f} s | {spread(ours, other)} |"

    def _memory(self, what: str, measure: Callable[[Trainer], int], *configs: Config) -> str:
        ours, other = (run_ranks(on_rank, config, measure, ranks=1)[0] / 2**20 for config in configs)
        return f"| {what} | {ours:.0f} MiB | {other:.0f} MiB | {ours / other:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["packing", "padding", "selective", "dropout"])
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print("| | This | The other | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.cases:
            for line in getattr(Cases(Path(folder), flags.rounds), name)():
                print(line, flush=True)


if __name__ == "__main__":
    main()
