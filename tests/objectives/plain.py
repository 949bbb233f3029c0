"""The objectives as a plain transformers loop would write them: one row at a time, with full logits."""

import random

import torch
import transformers
from torch.nn import functional

from tests.parity.harness import CLIP, LR, MOMENTUM, SEQ_LEN
from tests.parity.models import VOCAB
from tests.parity.reference import Step

BETA, TEMPERATURE = 0.3, 2.0


def pairs(count):
    """With unequal lengths, and replies from one token to nearly all."""
    chance = random.Random(count)

    def row(prompt):
        reply = [chance.randrange(VOCAB) for _ in range(chance.choice([1, 3, SEQ_LEN - len(prompt)]))]
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    prompts = ([chance.randrange(VOCAB) for _ in range(chance.randint(1, 12))] for _ in range(count))
    return [{"chosen": row(prompt), "rejected": row(prompt)} for prompt in prompts]


def load(path, auto=transformers.AutoModelForCausalLM):
    return auto.from_pretrained(path, dtype=torch.float32, experts_implementation="eager")


def _labelled_logits(model, row):
    labels = torch.tensor(row["labels"][1:])
    return model(torch.tensor([row["input_ids"]])).logits[0, :-1][labels != -100], labels[labels != -100]


def score(model, row):
    return -functional.cross_entropy(*_labelled_logits(model, row), reduction="sum")


def dpo(path, variant):
    start = load(path).requires_grad_(False)

    def loss(model, batch):
        total = 0
        for pair in batch:
            chosen, rejected = (score(model, pair[key]) - score(start, pair[key]) for key in ("chosen", "rejected"))
            if variant == "ipo":
                counts = [sum(label != -100 for label in pair[key]["labels"]) for key in ("chosen", "rejected")]
                total += (chosen / counts[0] - rejected / counts[1] - 1 / (2 * BETA)) ** 2
            elif variant == "hinge":
                total += torch.relu(1 - BETA * (chosen - rejected))
            else:
                total -= functional.logsigmoid(BETA * (chosen - rejected))
        return total / len(batch)

    return loss


def reward(model, batch):
    def value(row):
        return model.score(model.base_model(torch.tensor([row["input_ids"]])).last_hidden_state)[0, -1, 0]

    return -sum(functional.logsigmoid(value(pair["chosen"]) - value(pair["rejected"])) for pair in batch) / len(batch)


def distill(teacher_path):
    teacher = load(teacher_path).requires_grad_(False)

    def loss(model, batch):
        student, taught = (torch.cat([_labelled_logits(one, row)[0] for row in batch]) for one in (model, teacher))
        student, taught = ((logits / TEMPERATURE).log_softmax(dim=-1) for logits in (student, taught))
        return TEMPERATURE**2 * functional.kl_div(student, taught, log_target=True, reduction="batchmean")

    return loss


def train(model, loss_of, batches):
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM), []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        grads = {name: weight.grad.clone() for name, weight in model.named_parameters()}
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()
        optimizer.step()
        weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        steps.append(Step(loss=loss.item(), grad_norm=norm, grads=grads, weights=weights, router_loss=None))
    return steps
