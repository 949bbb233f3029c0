"""Saving and resharding SmolLM2-135M with Adam state (1.6 GB), beside `cp -r` and DeepSpeed's `ds_to_universal`.

    python benchmarks/checkpoints.py --folder /scratch
    python benchmarks/checkpoints.py --folder /scratch --scale 10 --rounds 1

The contenders take turns, each in a process of its own that is timed after its imports and until its output is
synced. The source is read beforehand, so that all find as much of it in the page cache as fits. `--scale` multiplies
the hidden size, and so the size of every tensor; it needs free room for twice the scaled checkpoint.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from launcher.checkpoint import Metadata, open_checkpoint
from launcher.checkpoint.destination import Destination
from launcher.checkpoint.folders import sync
from launcher.checkpoint.lazy import concatenate
from launcher.checkpoint.reshard import reshard
from launcher.checkpoint.stream import Stream
from launcher.cluster import run_ranks
from launcher.config import Config, compose
from launcher.config.schema.parallel import ParallelConfig
from launcher.placement import Placement

RUN = "model=smollm2_135m model.pretrained=false model.tokenizer=bytes data.seq_len=16 train.global_batch=2"
SOURCE, TARGET = ParallelConfig(sharding=2), ParallelConfig(mp=3, pp=2)
Work = Callable[[], object]


def measure_saves(placement: Placement, config: Config, folder: Path, rounds: int) -> dict[str, list[float]]:
    """How long `save` keeps this rank from training. Leaves a checkpoint in `folder`."""
    import torch.distributed as dist

    from launcher.checkpoint.describe import describe_model
    from launcher.checkpoint.save import Saver
    from launcher.comm.groups import connect
    from launcher.topology import resolve_degrees
    from launcher.training.trainer import Trainer, group_kinds

    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel))) as groups:
        trainer = Trainer(config, groups)
        trainer.fill_weights()
        saver, seconds = Saver(folder, trainer.state(), groups.saving, keep=1), defaultdict(list)
        for kind in ["first background", *["blocking", "background"] * rounds]:
            trainer.train_step()
            dist.barrier(groups.control)
            started = time.perf_counter()
            metadata = describe_model(Metadata(trainer.counters()), trainer.blueprint, config.model)
            saver.save(trainer.state(), metadata, background=kind != "blocking")
            seconds[kind].append(time.perf_counter() - started)
            saver.wait()
        return seconds


def save_with_deepspeed(placement: Placement, config: Config, folder: Path) -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    import torch
    import transformers

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group("gloo", store=placement.store, rank=placement.rank, world_size=placement.world)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config.model.config))
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)
    tokens = torch.arange(8)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder.parent, tag=folder.name, save_latest=False)


def widen(source: Path, dest: Path, scale: int) -> None:
    """Every tensor has the hidden size as the one dim that mp does not cut."""
    checkpoint = open_checkpoint(source)
    hidden_dim = {name: 1 - cut.get("dim", 1) for name, cut in checkpoint.metadata.cuts["tensors"].items()}
    tensors = {key: concatenate([tensor] * scale, hidden_dim[key.name]) for key, tensor in checkpoint.tensors.items()}
    reshard(replace(checkpoint, tensors=tensors), Destination(dest), Config(parallel=SOURCE), Stream())


def ours(source: Path, dest: Path) -> Work:
    return lambda: reshard(open_checkpoint(source), Destination(dest), Config(parallel=TARGET), Stream())


def copy(source: Path, dest: Path) -> Work:
    return lambda: subprocess.run(["cp", "-r", "--reflink=never", source, dest], check=True)


def ds_to_universal(source: Path, dest: Path) -> Work:
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.checkpoint.ds_to_universal import main

    flags = {"num_extract_workers": 4, "num_merge_workers": 2, "keep_temp_folder": False, "strict": True}
    return lambda: main(
        argparse.Namespace(input_folder=str(source), output_folder=str(dest), inject_missing_state=True, **flags)
    )


def timed(prepare: Callable[[Path, Path], Work], source: Path, dest: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the MiB by which this process's peak resident set rose."""

    def now() -> tuple[float, float, float]:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages), int(peak) / 1024

    with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
        work = prepare(source, dest)
        subprocess.run(["cat", *source.iterdir()], stdout=quiet, check=True)
        before = now()
        work()
        for path in dest.rglob("*"):
            sync(path)
        seconds, cpu, memory = (b - a for a, b in zip(before, now(), strict=True))
    shutil.rmtree(dest)
    os.sync()
    return seconds, cpu, memory


def race(contenders: dict[Callable[[Path, Path], Work], Path], dest: Path, rounds: int) -> None:
    results = defaultdict(list)
    for _ in range(rounds):
        for prepare, source in contenders.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results[prepare].append(process.submit(timed, prepare, source, dest).result())
    print(f"{sum(path.stat().st_size for path in contenders[ours].iterdir()) / 1e9:.1f} GB, median of {rounds}")
    for prepare, runs in results.items():
        seconds, cpu, memory = map(median, zip(*runs, strict=True))
        ratio = median(mine[0] / theirs[0] for mine, theirs in zip(results[ours], runs, strict=True))
        spread = f"{min(runs)[0]:.1f}-{max(runs)[0]:.1f}"
        last = f"peak memory +{memory:.0f} MiB" if prepare is ours else f"reshard takes {ratio:.2f}x this"
        print(f"  {prepare.__name__:<16}{seconds:6.1f} s ({spread}) {cpu:6.1f} CPU s   {last}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1)
    flags = parser.parse_args()
    config = compose([*RUN.split(), "parallel.sharding=2"])
    with tempfile.TemporaryDirectory(dir=flags.folder) as scratch:
        folder = Path(scratch)
        ranks = run_ranks(measure_saves, config, folder / "saved", flags.rounds, ranks=2)
        stalls = {kind: median(map(max, *(rank[kind] for rank in ranks))) for kind in ranks[0]}
        print("training waits for a save at sharding=2")
        for kind, seconds in stalls.items():
            print(f"  {kind:<16}{seconds:6.2f} s   {seconds / stalls['blocking']:.2f}x a blocking one", flush=True)

        source = open_checkpoint(folder / "saved").path
        contenders = {ours: source, copy: source}
        if flags.scale == 1:
            contenders[ds_to_universal] = folder / "global_step1"
            run_ranks(save_with_deepspeed, config, contenders[ds_to_universal], ranks=2)
        race(contenders, folder / "out", flags.rounds)
        if flags.scale > 1:
            widen(source, folder / "wide", flags.scale)
            race({ours: folder / "wide", copy: folder / "wide"}, folder / "out", flags.rounds)


if __name__ == "__main__":
    main()
