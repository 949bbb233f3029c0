"""A click model's step with spread tables, beside the same model under DDP and, if it is installed, under TorchRec.

    python -m benchmarks.tables [ROUNDS]

Two CPU ranks on gloo train with SGD. All contenders live in the same ranks and take their steps in turn, on the same
ids. Our step includes checking and stacking its rows; the peers are handed finished tensors.
"""

import statistics
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.config import Config, compose
from launcher.data import Samples
from launcher.models.named_inputs import NamedInputs
from launcher.placement import Placement
from launcher.topology import resolve_degrees
from launcher.training.trainer import Trainer, group_kinds

RANKS, BATCH, TABLES, BAG, WIDTH, LR = 2, 4096, 4, 8, 16, 0.01
SMALL, LARGE, WARM_UP = 1_000_000, 10_000_000, 2
Step = Callable[[], object]
Prepare = Callable[[Tensor, Tensor], Step]
"""From a rank's ids [samples, TABLES, BAG] and labels to the step that is timed."""


def top() -> nn.Module:
    return nn.Sequential(nn.Linear(TABLES * WIDTH, 256), nn.ReLU(), nn.Linear(256, 1), nn.Flatten(0))


class Clicks(nn.Module):
    def __init__(self, rows: int, sparse: bool = False) -> None:
        super().__init__()
        bags = (nn.EmbeddingBag(rows // TABLES, WIDTH, mode="sum", sparse=sparse) for _ in range(TABLES))
        self.tables, self.top = nn.ModuleList(bags), top()

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(torch.cat([table(ids[:, index]) for index, table in enumerate(self.tables)], dim=1))


def example_rows() -> list[dict[str, object]]:
    return [{"ids": np.zeros((TABLES, BAG), np.int64), "labels": 0.0}]


def config_for(rows: int, *more: str) -> Config:
    words = (
        f"model=hf model._target_=benchmarks.tables.Clicks model.args.rows={rows} model.plan.styles={{tables.*:table}} "
        "data._target_=benchmarks.tables.example_rows loss._target_=torch.nn.BCEWithLogitsLoss loss.args.reduction=sum "
        f"optim=sgd optim.lr={LR} train.global_batch={BATCH} train.micro_batch={BATCH // RANKS} parallel.dp={RANKS} "
        "cluster.device=cpu cluster.backend=gloo"
    )
    return compose([*words.split(), *more])


def ours(trainer: Trainer) -> Prepare:
    def prepare(ids: Tensor, labels: Tensor) -> Step:
        pairs = zip(ids.numpy(), labels.numpy(), strict=True)
        rows = [NamedInputs("a row", {"ids": one, "labels": np.asarray(label)}) for one, label in pairs]
        samples = Samples.of_inputs(rows, len(rows))
        return lambda: trainer.train_step(samples=samples)

    trainer.fill_weights()
    return prepare


def stepping(model: nn.Module, optimizer: torch.optim.Optimizer, given: object, labels: Tensor) -> Step:
    def step() -> None:
        nn.functional.binary_cross_entropy_with_logits(model(given), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp(rows: int, sparse: bool) -> Prepare:
    model = DistributedDataParallel(Clicks(rows, sparse), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    return lambda ids, labels: stepping(model, optimizer, ids, labels)


def torchrec_peer(rows: int) -> Prepare:
    """As its planner shards the tables, with the update fused into the backward pass."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel

    keys = [f"slot{index}" for index in range(TABLES)]

    class Recommender(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"embedding_dim": WIDTH, "num_embeddings": rows // TABLES}
            tables = [torchrec.EmbeddingBagConfig(name=key, feature_names=[key], **sizes) for key in keys]
            self.tables, self.top = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")), top()

        def forward(self, ids: object) -> Tensor:
            return self.top(self.tables(ids).values())

    plain = Recommender()
    _apply_optimizer_in_backward(torch.optim.SGD, plain.tables.parameters(), {"lr": LR})
    model = DistributedModelParallel(plain, device=torch.device("cpu"))
    optimizer = torch.optim.SGD(plain.top.parameters(), LR)

    def prepare(ids: Tensor, labels: Tensor) -> Step:
        lengths = torch.full((TABLES * len(ids),), BAG)
        given = torchrec.KeyedJaggedTensor(keys, ids.transpose(0, 1).flatten(), lengths=lengths)
        return stepping(model, optimizer, given, labels)

    return prepare


def on_rank(placement: Placement, rounds: int) -> tuple[dict[str, list[tuple[float, float]]], float]:
    """Each contender's seconds on the clock and on the CPU, and the share of the large tables that this rank holds."""
    config = config_for(SMALL)
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel))) as groups:
        large, any_ids = Trainer(config_for(LARGE), groups), "plugins.table.any_ids=[tables.*]"
        contenders = {
            "ours, 1M": (SMALL, ours(Trainer(config, groups))),
            "ours, 10M": (LARGE, ours(large)),
            "ours, any ids, 1M": (SMALL, ours(Trainer(config_for(SMALL, any_ids), groups))),
            "ours, any ids, 10M": (SMALL, ours(Trainer(config_for(LARGE, any_ids), groups))),
            "DDP, dense, 1M": (SMALL, ddp(SMALL, sparse=False)),
            "DDP, dense, 10M": (LARGE, ddp(LARGE, sparse=False)),
            "DDP, sparse, 10M": (LARGE, ddp(LARGE, sparse=True)),
        }
        if find_spec("torchrec"):
            contenders["TorchRec, 10M"] = (LARGE, torchrec_peer(LARGE))
        seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        for turn in range(WARM_UP + rounds):
            for name, (rows, prepare) in contenders.items():
                chance = torch.Generator().manual_seed(turn * RANKS + placement.rank)
                ids = torch.randint(rows // TABLES, (BATCH // RANKS, TABLES, BAG), generator=chance)
                step = prepare(ids, torch.randint(2, (len(ids),), generator=chance).float())
                dist.barrier(groups.control)
                clock, cpu = time.perf_counter(), time.process_time()
                step()
                if turn >= WARM_UP:
                    seconds[name].append((time.perf_counter() - clock, time.process_time() - cpu))
        held = sum(tensor.numel() for _, shard, tensor in large.state() if shard.name.startswith("tables."))
        return seconds, held / (LARGE * WIDTH)


def main() -> None:
    from benchmarks import tables  # Ranks find functions by module, and do not run this one as a script.

    ranks = run_ranks(tables.on_rank, int(sys.argv[1]) if sys.argv[1:] else 20, ranks=RANKS)
    # [rounds, 2]: the slower rank's clock, and both ranks' CPU time.
    rounds = {name: np.array([seconds[name] for seconds, _ in ranks]) for name in ranks[0][0]}
    rounds = {name: np.stack([one[..., 0].max(0), one[..., 1].sum(0)], axis=1) for name, one in rounds.items()}
    print(f"{'median':45}{'clock':>8}{'CPU':>8}")
    for name, one in rounds.items():
        print(f"{name + ', ms':45}" + "".join(f"{1000 * statistics.median(column):8.1f}" for column in one.T))
    pairs = [("ours, 10M", "ours, 1M"), ("ours, any ids, 10M", "ours, any ids, 1M"), ("ours, 1M", "DDP, dense, 1M")]
    pairs += [("ours, 10M", name) for name in rounds if name.endswith("10M") and not name.startswith("ours")]
    for first, second in pairs:
        ratios = (rounds[first] / rounds[second]).T
        print(f"{f'{first} / {second}':45}" + "".join(f"{statistics.median(column):8.2f}" for column in ratios))
    print("a rank's share of the tables:", ", ".join(f"{share:.3f}" for _, share in ranks))


if __name__ == "__main__":
    main()
