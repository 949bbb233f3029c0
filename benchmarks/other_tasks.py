"""A step of ViT and of BERT at dp=2, over that of torch's DDP, on two CPU ranks of one thread.

    python -m benchmarks.other_tasks [--rounds N] [--layers N] [vit] [bert]

Both live in the same two processes and take turns step by step, from the same weights on the same rows, with AdamW
and clipping. A ratio is taken within each round. We run on gloo alone, which leaves us no transport that DDP lacks.
"""

import argparse
import math
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workload import spread
from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.config import Config, compose
from launcher.placement import Placement
from launcher.topology import resolve_degrees
from launcher.training.trainer import Trainer, group_kinds

ROWS_A_RANK, WARM_UP, CLASSES = 4, 1, 10
AUTO = {"vit": transformers.AutoModelForImageClassification, "bert": transformers.AutoModelForSequenceClassification}
Times = dict[str, list[float]]


@cache
def rows(name: str, count: int) -> list[dict[str, Any]]:
    """Images of 224 x 224 pixels, or texts of 64 to 128 tokens."""
    chance = torch.Generator().manual_seed(0)
    if name == "vit":
        inputs = [{"pixel_values": torch.randn(3, 224, 224, generator=chance)} for _ in range(count)]
    else:
        lengths = torch.randint(64, 129, (count,), generator=chance).tolist()
        inputs = [{"input_ids": torch.randint(1, 30000, (length,), generator=chance)} for length in lengths]
    return [row | {"labels": index % CLASSES} for index, row in enumerate(inputs)]


def collated(batch: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    labels = torch.tensor([row["labels"] for row in batch])
    if "pixel_values" in batch[0]:
        return {"pixel_values": torch.stack([row["pixel_values"] for row in batch]), "labels": labels}
    ids = pad_sequence([row["input_ids"] for row in batch], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def race(placement: Placement, config: Config, name: str) -> tuple[Times, Times]:
    """The seconds and the CPU seconds of each step. Raises if the losses differ."""
    torch.set_num_threads(1)
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel))) as groups:
        trainer = Trainer(config, groups)
        trainer.fill_weights()
        model = AUTO[name].from_pretrained(config.model.path).train()
        peer, optim = DistributedDataParallel(model, gradient_as_bucket_view=True), config.optim
        betas = (optim.betas[0], optim.betas[1])
        optimizer = torch.optim.AdamW(model.parameters(), optim.lr, betas, optim.eps, optim.weight_decay, fused=True)

        def ddp_step(step: int) -> float:
            first = (2 * step + groups.rank) * ROWS_A_RANK
            loss = peer(**collated(rows(**config.data.args)[first : first + ROWS_A_RANK])).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip_norm or math.inf)
            optimizer.step()
            optimizer.zero_grad()
            total = loss.detach()
            dist.all_reduce(total)
            return total.item() / 2

        steps = {"ours": lambda step: trainer.train_step()["loss"], "DDP": ddp_step}
        wall: Times = {who: [] for who in steps}
        cpu: Times = {who: [] for who in steps}
        for step in range(config.train.steps):
            losses = {}
            for who in list(steps)[:: 1 if step % 2 else -1]:
                dist.barrier()
                started, used = time.perf_counter(), time.process_time()
                losses[who] = steps[who](step)
                dist.barrier()
                if step >= WARM_UP:
                    wall[who].append(time.perf_counter() - started)
                    cpu[who].append(time.process_time() - used)
            if not math.isclose(losses["ours"], losses["DDP"], rel_tol=1e-3):
                raise AssertionError(f"the losses of step {step + 1} differ: {losses}")
        return wall, cpu


def main() -> None:
    from benchmarks import other_tasks  # Ranks find functions by module, and do not run this one as a script.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(AUTO))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--layers", type=int, default=12, help="of the base model's 12")
    flags = parser.parse_args()
    print("| Model | Ours, s | DDP, s | Over DDP | The same in CPU time |\n" + "|---" * 5 + "|")
    for name in flags.models:
        with tempfile.TemporaryDirectory() as folder:
            values = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_labels": CLASSES}
            architecture = transformers.AutoConfig.for_model(name, num_hidden_layers=flags.layers, **values)
            AUTO[name].from_config(architecture).save_pretrained(folder)
            steps = WARM_UP + flags.rounds
            config = compose(
                f"model=hf model.path={folder} data._target_={other_tasks.__name__}.rows data.args.name={name} "
                f"data.args.count={2 * ROWS_A_RANK * steps} data.shuffle=false train.steps={steps} optim.lr=1e-5 "
                f"train.global_batch={2 * ROWS_A_RANK} train.micro_batch={ROWS_A_RANK} parallel.dp=2 "
                "optim.weight_decay=0.01 cluster.device=cpu cluster.backend=gloo".split()
            )
            wall, cpu = run_ranks(other_tasks.race, config, name, ranks=2, log_dir=Path(folder))[0]
        seconds = [f"{median(times):.2f}" for times in wall.values()]
        print(f"| {' | '.join([name, *seconds, spread(*wall.values()), spread(*cpu.values())])} |", flush=True)


if __name__ == "__main__":
    main()
