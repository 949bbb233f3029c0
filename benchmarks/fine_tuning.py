"""One epoch of SFT and one of DPO on two ranks, from the command to the saved model, beside trl.

    python -m benchmarks.fine_tuning [--rounds N] [sft] [dpo]

Both read the same chats through the same template, with cold caches, and train in fp32. They must learn the same number
of tokens, and their saved models must have moved the loss alike. Where our ranks multiply with oneDNN, we run once
more on MKL, as the peer does.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.chats import TEMPLATE, write_chats
from benchmarks.workload import spread
from launcher.compat import onednn

BIN, MODEL, LR = Path(sys.executable).parent, "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-5
_JUDGED_ROWS = 8
_OURS = (
    f"model=hf model.path={MODEL} data=chat data.seq_len=1024 train.epochs=1 optim.lr={LR} optim.weight_decay=0 "
    "cluster.device=cpu parallel.sharding=2 parallel.sharding_stage=3"
)
_THEIRS = {
    "num_train_epochs": 1,
    "max_length": 1024,
    "learning_rate": LR,
    "lr_scheduler_type": "constant",
    "use_cpu": True,
    "bf16": False,
    "model_init_kwargs": {"dtype": "float32"},
    "activation_checkpointing": False,
    "ddp_find_unused_parameters": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
}


def _in_microbatches(size: int, count: int) -> dict[str, int]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}


class Job(NamedTuple):
    rows: int
    ours: str
    theirs: dict[str, dict[str, Any]]
    """The peer's settings, by the name of each way to run it."""


_EVENED_OUT = {"train_sampling_strategy": "batch_rebalance"}
JOBS = {
    "sft": Job(
        rows=64,
        ours="train.global_batch=16 train.micro_batch=4",
        theirs={
            "rebalanced": {"assistant_only_loss": True, **_EVENED_OUT, **_in_microbatches(2, 4)},
            "packed": {"assistant_only_loss": True, "packing": True, **_in_microbatches(1, 2)},
        },
    ),
    "dpo": Job(
        rows=32,
        ours="objective=dpo train.global_batch=8 train.micro_batch=2",
        theirs={
            "rebalanced": {"precompute_ref_log_probs": True, "remove_unused_columns": False}
            | _EVENED_OUT
            | _in_microbatches(1, 4)
        },
    ),
}


class Result(NamedTuple):
    seconds: float
    peak_mib: float
    learnt: int
    saved: Path


def run_ours(job: str, variables: dict[str, str], data: Path, template: Path, folder: Path) -> Result:
    words = f"{_OURS} {JOBS[job].ours} data.path={data} data.cache_dir={folder}/cache run.dir={folder}/run".split()
    words += [f"data.chat_template={template}"] if job == "sft" else []
    seconds, peak, _ = _measured(folder, BIN / "launch", *words, **variables)
    more_seconds, second_peak, _ = _measured(folder, BIN / "launch", "export", folder / "run", folder / "model")
    steps = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return Result(seconds + more_seconds, max(peak, second_peak), sum(s["tokens"] for s in steps), folder / "model")


def run_theirs(job: str, way: str, data: Path, template: Path, folder: Path) -> Result:
    settings = _THEIRS | JOBS[job].theirs[way] | {"output_dir": f"{folder}/model"}
    settings |= {"chat_template_path": str(template)} if job == "sft" else {}
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = ["-m", "benchmarks.trl_run", job, MODEL, data, json.dumps(settings)]
    seconds, peak, output = _measured(folder, *torchrun, *script)
    last = next(line for line in reversed(output.splitlines()) if line.startswith('{"learnt"'))
    return Result(seconds, peak, json.loads(last)["learnt"], folder / "model")


def _measured(folder: Path, *command: Any, **variables: str) -> tuple[float, float, str]:
    """Its seconds, the peak resident MiB of its largest process, and its output."""
    environment, log = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables, folder / "log"
    started = time.perf_counter()
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-3000:]}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024, log.read_text()


@torch.no_grad()
def judge(model_path: Path | str, data: Path) -> float:
    """By plain transformers, on the first rows: the loss of the answers; for pairs, less that of the rejected ones."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def summed_loss(turns: list[dict[str, str]]) -> float:
        options = {"chat_template": TEMPLATE, "return_assistant_tokens_mask": True, "return_tensors": "pt"}
        row = tokenizer.apply_chat_template(turns, **options)
        labels = row["input_ids"].masked_fill(row["assistant_masks"] == 0, -100)
        return model(row["input_ids"], labels=labels, num_items_in_batch=1).loss.item()

    rows = [json.loads(line) for line in data.read_text().splitlines()[:_JUDGED_ROWS]]
    if "messages" in rows[0]:
        return sum(summed_loss(row["messages"]) for row in rows)
    return sum(
        summed_loss(row["prompt"] + row["chosen"]) - summed_loss(row["prompt"] + row["rejected"]) for row in rows
    )


def check_same_work(results: dict[str, Result], data: Path) -> None:
    """The samples come in another order, so the weights differ. Each must have gained about as much."""
    if len({result.learnt for result in results.values()}) > 1:
        raise AssertionError(f"the learnt tokens differ: {results}")
    start = judge(MODEL, data)
    gains = {name: start - judge(result.saved, data) for name, result in results.items()}
    print(f"{results['ours'].learnt:,} learnt tokens; gains in nats:", {k: round(v, 1) for k, v in gains.items()})
    if not all(gain > 0 and math.isclose(gain, gains["ours"], rel_tol=0.3) for gain in gains.values()):
        raise AssertionError(f"the saved models have not learnt alike: {gains}")


def compare(job: str, folder: Path, rounds: int) -> None:
    data, template = folder / f"{job}.jsonl", folder / "template.jinja"
    write_chats(data, JOBS[job].rows, pairs=job == "dpo")
    template.write_text(TEMPLATE)
    ours = {"ours": {}} | ({"ours on MKL": {"MKL_CBWR": "AUTO"}} if onednn.is_faster() else {})
    taken: list[dict[str, Result]] = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            results = {}
            for name, variables in ours.items():
                results[name] = run_ours(job, variables, data, template, Path(tempfile.mkdtemp(dir=scratch)))
            for way in JOBS[job].theirs:
                results[way] = run_theirs(job, way, data, template, Path(tempfile.mkdtemp(dir=scratch)))
            print({name: f"{one.seconds:.0f} s, {one.peak_mib:.0f} MiB" for name, one in results.items()}, flush=True)
            if not taken:
                check_same_work(results, data)
        taken.append(results)
    print("| Job | We | trl | Ours, s | trl, s | Time | Ours, MiB | trl, MiB | Memory |\n" + "|---" * 9 + "|")
    for pair in product(ours, JOBS[job].theirs):
        cells = [job.upper(), *pair]
        for field in ("seconds", "peak_mib"):
            own, theirs = ([getattr(results[name], field) for results in taken] for name in pair)
            cells += [f"{median(own):.0f}", f"{median(theirs):.0f}", spread(own, theirs)]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()
    # Neither side is to pay for the download.
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        for job in flags.jobs:
            compare(job, Path(folder), flags.rounds)


if __name__ == "__main__":
    main()
