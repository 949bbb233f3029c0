"""The MFU and peak memory of a 1B Llama in bf16 on one GPU, beside the transformers Trainer.

    python -m benchmarks.gpu [--micro-batch N] [--peak-tflops N]
    python -m benchmarks.gpu --device cpu --tiny --tokens 64 --no-compile     # the same code, without a GPU

Each contender has a process of its own, and trains from the same weights on the same samples with fp32 master weights,
fused AdamW and clipping. It fails if a loss differs from ours. The aims: 45% MFU on an H100, and 1.3x the Trainer.
It downloads nothing and ends within ten minutes: ours runs first, and each row is printed as soon as it is known.
"""

import argparse
import json
import math
import os
import resource
import tempfile
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from launcher.cluster import run_ranks
from launcher.config import Config, compose
from launcher.errors import RunError
from launcher.hardware import GIB, find_hardware
from launcher.models.blueprint import Blueprint
from launcher.models.flops import flops_per_token
from launcher.placement import Placement
from launcher.training.callback import Callback
from launcher.training.loop import train

WARM_UP, LOSS_TOLERANCE, SECONDS_IN_ALL = 4, 1e-2, 570
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMA_1B, TINY = (128256, 2048, 8192, 16, 32), (256, 64, 128, 2, 8)


@dataclass
class Record:
    losses: list[float] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def note(self, loss: float) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.losses.append(loss)
        self.ends.append(time.perf_counter())
        self.peak_bytes = torch.cuda.max_memory_allocated() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def step_seconds(self) -> float:
        return median(end - start for start, end in pairwise(self.ends[WARM_UP - 1 :]))


def ours(placement: Placement, config: Config) -> Record:
    record, noting = Record(), Callback()
    noting.on_step = lambda trainer, metrics: record.note(metrics["loss"])
    train(config, placement, [noting])
    return record


def theirs(placement: Placement, config: Config, rows: torch.Tensor, options: dict[str, Any]) -> Record:
    """As its guide to training on one GPU advises: bf16, TF32, SDPA, fused AdamW, and `options`."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # Or it would wrap the model in DDP.
        os.environ.pop(name, None)
    on_gpu, run = config.cluster.device == "cuda", config.train
    arguments = transformers.TrainingArguments(
        config.run.dir,
        max_steps=run.steps,
        per_device_train_batch_size=run.micro_batch,
        gradient_accumulation_steps=run.global_batch // run.micro_batch,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=config.optim.lr,
        lr_scheduler_type="constant",
        max_grad_norm=run.clip_norm,
        bf16=True,
        tf32=on_gpu or None,
        use_cpu=not on_gpu,
        logging_steps=1,
        logging_nan_inf_filter=False,  # It waits for the GPU after every microbatch.
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    record, noting = Record(), transformers.TrainerCallback()
    noting.on_log = lambda *_, logs, **__: record.note(logs["loss"]) if "loss" in logs else None
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)
    samples = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[noting]).train()
    return record


def prepare(flags: argparse.Namespace, folder: Path) -> tuple[Config, torch.Tensor]:
    """Our config and all rows. A few tokens are frequent, so the loss falls and a wrong update would show."""
    torch.manual_seed(0)
    sizes, steps = dict(zip(SIZES, TINY if flags.tiny else LLAMA_1B, strict=True)), WARM_UP + flags.steps
    llama = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(llama, dtype=torch.bfloat16).save_pretrained(folder / "model")
    rows = (llama.vocab_size ** torch.rand(steps * flags.rows, flags.tokens)).long() - 1
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    overrides = (
        f"model=hf model.path={folder}/model data=tokens data.path={folder}/rows.jsonl data.cache_dir={folder} "
        f"data.shuffle=false data.seq_len={flags.tokens} train.steps={steps} train.global_batch={flags.rows} "
        f"train.micro_batch={flags.micro_batch} train.precision=bf16 train.compile={flags.compile} "
        f"optim.lr={1e-3 if flags.tiny else 1e-5} optim.weight_decay=0 checkpoint.enabled=false run.dir={folder} "
        f"lr_schedule=constant cluster.device={flags.device}"
    ) + f" hardware.peak_tflops={flags.peak_tflops}" * bool(flags.peak_tflops)
    return compose(overrides.split()), rows


def main() -> None:
    from benchmarks import gpu  # Ranks find functions by module, and do not run this one as a script.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a model of 0.1M parameters")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--peak-tflops", type=float, help="the dense bf16 peak of a GPU that has no preset")
    for name, default in (("steps", 12), ("rows", 16), ("micro-batch", 4), ("tokens", 2048)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    flags, deadline = parser.parse_args(), time.monotonic() + SECONDS_IN_ALL
    if flags.device == "cuda" and not torch.cuda.device_count():
        parser.exit(1, "this needs a GPU, and torch sees none. To try it on a CPU, see --help.\n")
    # The Trainer would spread over all GPUs that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    peers = {"Trainer, compiled" if flags.compile else "Trainer": {"torch_compile": flags.compile}}
    if flags.device == "cuda" and find_spec("liger_kernel"):
        peers["Trainer, Liger kernels"] = {"use_liger_kernel": True}
    elif flags.device == "cuda":
        print("liger-kernel is not installed, so the Trainer runs without it\n")
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as folder:
        config, rows = prepare(flags, Path(folder))
        hardware, tokens = find_hardware(config), flags.rows * flags.tokens
        flops = tokens * flops_per_token(Blueprint(config.model), flags.tokens)
        peak = hardware.peak_flops(torch.bfloat16, 1)
        print(f"{hardware.name}, torch {torch.__version__}, {flags.rows} x {flags.tokens} tokens a step\n")
        print("| | Tokens/s | MFU | Peak GiB | Our speed over it | Our memory over it | Loss |\n" + "|---" * 7 + "|")

        def run(contender: Any, *args: Any) -> Record:
            left = max(1.0, deadline - time.monotonic())
            return run_ranks(contender, config, *args, ranks=1, timeout=left, log_dir=Path(folder))[0]

        def show(name: str, record: Record) -> None:
            seconds, gib = record.step_seconds(), record.peak_bytes / GIB
            mfu = f"{flops / seconds / peak:.1%}" if peak else "give --peak-tflops"
            ratios = f"{seconds / mine.step_seconds():.2f} | {mine.peak_bytes / record.peak_bytes:.2f}"
            fall = f"{record.losses[0]:.3f} to {record.losses[-1]:.3f}"
            print(f"| {name} | {tokens / seconds:,.0f} | {mfu} | {gib:.1f} | {ratios} | {fall} |", flush=True)

        mine, faults = run(gpu.ours), []
        show("Ours", mine)
        for name, options in peers.items():
            try:
                record = run(gpu.theirs, rows, options)
            except RunError as error:  # One that runs out of memory or time must not cost the others.
                faults.append(f"{name} failed: {error}")
                continue
            show(name, record)
            pairs = zip(record.losses, mine.losses, strict=True)
            if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs):
                faults.append(f"the losses of {name} are {record.losses}, and ours are {mine.losses}")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
