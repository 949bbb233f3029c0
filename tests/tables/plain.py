"""Models with tables, their rows, and a one-process loop with torch's sparse gradients. None of it is ours."""

import random
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

BATCH, STEPS, WIDTH, LR, TABLE_SCALE, CLIP, EPS = 12, 6, 4, 0.05, 2.0, 0.3, 1e-4
# The last has fewer rows than there are ranks.
SIZES = {"single": 37, "bag": 23, "ragged": 29, "tiny": 2}
LARGE_IDS = [0, 2**63 - 1, -(2**63), -1, *(random.Random(n).getrandbits(64) - 2**63 for n in range(33))]


class Clicks(nn.Module):
    """One table of each kind, of which one is looked up twice."""

    def __init__(self, capacity=None, sparse=False, mode="mean"):
        super().__init__()
        sizes = dict.fromkeys(SIZES, capacity) if capacity else SIZES
        self.tables = nn.ModuleDict()
        self.tables["single"] = nn.Embedding(sizes["single"], WIDTH, sparse=sparse)
        self.tables["bag"] = nn.EmbeddingBag(sizes["bag"], WIDTH, mode=mode, padding_idx=0, sparse=sparse)
        ragged = nn.EmbeddingBag(sizes["ragged"], WIDTH, mode="sum", include_last_offset=True, sparse=sparse)
        self.tables["ragged"] = ragged
        self.tables["tiny"] = nn.Embedding(sizes["tiny"], WIDTH, sparse=sparse)
        self.top = nn.Sequential(nn.Linear(5 * WIDTH + 2, 16), nn.Tanh(), nn.Linear(16, 1))
        for table in self.tables.values() if capacity else ():
            nn.init.zeros_(table.weight)  # Which row an id gets then makes no difference.

    def forward(self, single, bag, ragged, tiny, dense):
        tables, is_kept = self.tables, ragged != 0
        offsets = nn.functional.pad(is_kept.sum(dim=1).cumsum(dim=0), (1, 0))
        weights = dense[:, :1].expand(ragged.shape)[is_kept]
        vectors = [tables["single"](single[:, 0]), tables["single"](single[:, 1]) * 2, tables["bag"](bag)]
        vectors += [tables["ragged"](ragged[is_kept], offsets, per_sample_weights=weights), tables["tiny"](tiny)]
        return self.top(torch.cat([*vectors, dense], dim=1)).squeeze(1)


class Branching(Clicks):
    def forward(self, single, bag, ragged, tiny, dense):
        extra = self.tables["tiny"](tiny).sum() if single[0, 0] % 2 else 0
        return super().forward(single, bag, ragged, tiny, dense) + extra


class ReadsWeight(Clicks):
    def forward(self, single, bag, ragged, tiny, dense):
        return super().forward(single, bag, ragged, tiny, dense) + self.tables["tiny"].weight.sum()


def changed_clicks(change):
    model = Clicks()
    if change == "tied":
        model.twin = model.tables["tiny"]
    else:
        setattr(model.tables["tiny"], change, 1.0)
    return model


def rows(large=False):
    """Low ids come often. With `large`, each id stands for one of `LARGE_IDS`."""
    chance = random.Random(1)

    def ids(slot, count, width, least=0):
        drawn = [least + int((SIZES[slot] - least) * chance.random() ** 2) for _ in range(count)]
        return [LARGE_IDS[one] if large else one for one in drawn] + [0] * (width - count)

    return [
        {
            "single": ids("single", 2, 2),
            "bag": ids("bag", chance.randint(0, 3), 3, least=1),
            "ragged": ids("ragged", chance.randint(0, 4), 4, least=1),
            "tiny": ids("tiny", 1, 1)[0],
            "dense": [chance.random() + 0.5, chance.random()],
            "labels": float(chance.random() < 0.4),
        }
        for _ in range(BATCH * STEPS)
    ]


class RowAdagrad(torch.optim.Optimizer):
    def __init__(self, weights, lr, eps):
        super().__init__(weights, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for weight in group["params"]:
            sums = self.state[weight].setdefault("sum", torch.zeros(len(weight)))
            for row, grad in zip(weight.grad.indices()[0], weight.grad.values(), strict=True):
                sums[row] += (grad**2).mean()
                weight[row] -= group["lr"] * grad / (sums[row].sqrt() + group["eps"])


class Admission:
    """Which of a table's small ids have a row, where there is room for all."""

    def __init__(self, after, every, decay, click_weight, min_score, max_age):
        self.rules = after, every, decay, click_weight, min_score, max_age
        self.shows, self.clicks, self.last_seen, self.admitted = Counter(), Counter(), {}, set()
        self.evicted = Counter()

    def end_step(self, step, sightings):
        """Returns the ids that leave."""
        after, every, decay, click_weight, min_score, max_age = self.rules
        for one, label in sightings:
            self.shows[one] += 1
            self.clicks[one] += label
            self.last_seen[one] = step
        self.admitted |= {one for one, _ in sightings if self.shows[one] >= after}
        leaving = []
        for one in list(self.shows) if step % every == 0 else ():
            self.shows[one] *= decay
            self.clicks[one] *= decay
            is_poor = self.shows[one] - self.clicks[one] + click_weight * self.clicks[one] < min_score
            if is_poor or step - self.last_seen[one] >= max_age:
                self.evicted["score" if is_poor else "age"] += one in self.admitted
                del self.shows[one], self.clicks[one]
                self.admitted.discard(one)
                leaving.append(one)
        return leaving


class Step(NamedTuple):
    loss: float
    grad_norm: float
    grads: dict
    weights: dict
    logits: torch.Tensor
    labels: torch.Tensor
    counts: dict
    """For each table that admits: id -> (shows, clicks, whether it is admitted)."""
    router_loss: None = None


def train(start, optimizer, admissions=None):
    model, steps, admissions = Clicks(sparse=True), [], admissions or {}
    model.load_state_dict(start)
    tables, rate = list(model.tables.parameters()), LR * TABLE_SCALE
    sparse = {
        "sgd": lambda: torch.optim.SGD(tables, rate),
        "adagrad": lambda: RowAdagrad(tables, rate, EPS),
        "adam": lambda: torch.optim.SparseAdam(tables, rate, eps=EPS),
    }[optimizer]()
    dense = torch.optim.AdamW(model.top.parameters(), LR, eps=EPS)
    for step in range(1, STEPS + 1):
        some = rows()[(step - 1) * BATCH : step * BATCH]
        batch = {name: torch.tensor([row[name] for row in some]) for name in some[0]}
        labels = batch.pop("labels")
        model.zero_grad()
        logits = model(**batch)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        loss.backward()
        for slot, table in model.tables.items():
            grad = table.weight.grad.coalesce()
            kept = [slot not in admissions or one in admissions[slot].admitted for one in grad.indices()[0].tolist()]
            parts = grad.indices()[:, kept], grad.values()[kept]
            table.weight.grad = torch.sparse_coo_tensor(*parts, grad.shape, check_invariants=True).coalesce()
        grads = {name: weight.grad.to_dense().clone() for name, weight in model.named_parameters()}
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm().item()
        for weight in model.parameters():
            (weight.grad.values() if weight.grad.is_sparse else weight.grad).mul_(min(1, CLIP / (norm + 1e-6)))
        sparse.step()
        dense.step()
        for slot, admission in admissions.items():
            ids = batch[slot].view(BATCH, -1).tolist()
            seen = [(one, label) for row, label in zip(ids, labels.tolist(), strict=True) for one in row]
            leaving = admission.end_step(step, [pair for pair in seen if pair[0] or slot in ("single", "tiny")])
            weight = model.tables[slot].weight
            for tensor in (weight.detach(), *sparse.state[weight].values()):
                if torch.is_tensor(tensor):
                    tensor[leaving] = 0
        weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        counts = {
            slot: {key: (one.shows[key], one.clicks[key], key in one.admitted) for key in one.shows}
            for slot, one in admissions.items()
        }
        steps.append(Step(loss.item(), norm, grads, weights, logits.detach(), labels, counts))
    return steps


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(64, 8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, hidden, ids):
        return hidden + self.down(self.up(hidden * self.table(ids).sum(dim=1)).tanh())


class Deep(nn.Module):
    """Each of its layers has a table."""

    def __init__(self):
        super().__init__()
        self.first, self.tables, self.last = nn.Linear(2, 8), nn.ModuleList([_Block(), _Block()]), nn.Linear(8, 1)

    def forward(self, single, dense):
        hidden = self.first(dense)
        for block in self.tables:
            hidden = block(hidden, single)
        return self.last(hidden).squeeze(1)


class Convolving(nn.Module):
    """A table feeds convolutions, with dropout between them."""

    def __init__(self):
        super().__init__()
        self.tables, self.drop = nn.ModuleList([nn.Embedding(64, 12)]), nn.Dropout(0.3)
        self.filters, self.last = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.Tanh()), nn.Linear(36, 1)

    def forward(self, single):
        return self.last(self.filters(self.drop(self.tables[0](single))).flatten(1)).squeeze(1)
