"""A plain one-process transformers loop. It shares no code with the product."""

import random
from dataclasses import dataclass

import torch
import transformers


@dataclass
class Step:
    loss: float
    grad_norm: float
    grads: dict
    weights: dict
    router_loss: float | None = None


def uneven_rows(count, length, vocab):
    """Token rows of many lengths. Some have no label, some one, some all; one predicts the last word."""
    chance = random.Random(0)
    rows = []
    for index in range(count):
        ids = [chance.randrange(vocab) for _ in range(length if index % 3 == 0 else chance.randint(3, length))]
        ids[-1] = vocab - 1
        labelled = [len(ids), 1, 0, chance.randint(2, len(ids))][index % 4]
        rows.append({"input_ids": ids, "labels": [-100] * (len(ids) - labelled) + ids[len(ids) - labelled :]})
    return rows


def train_plainly(path, batches, make_optimizer, clip_norm, balances=True, dtype=torch.float32):
    """Each row runs alone and unpadded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, attn_implementation="eager")
    router_weight = (balances and getattr(model.config, "router_aux_loss_coef", None)) or None
    if any(hasattr(module, "has_gate") for module in model.modules()):
        model.set_experts_implementation("eager")
    optimizer = make_optimizer(model.train().parameters())
    steps = []
    for rows in batches:
        predicted = sum(label != -100 for row in rows for label in row["labels"][1:])
        loss = router_loss = 0.0
        for row in rows:
            options = {} if router_weight is None else {"output_router_logits": True}
            output = model(input_ids=torch.tensor([row["input_ids"]]), **options)
            targets = torch.tensor(row["labels"][1:], dtype=torch.long)
            term = (
                torch.nn.functional.cross_entropy(output.logits[0, :-1].float(), targets, reduction="sum") / predicted
            )
            loss += term.item()
            if router_weight is not None:
                balance = _balance(model, output.router_logits) / len(rows)
                router_loss += balance.item()
                term = term + router_weight * balance
            term.backward()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        grads = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        norm = sum(grad.double().square().sum() for grad in grads.values()).sqrt()
        if clip_norm:
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), clip_norm, norm.float())
        optimizer.step()
        optimizer.zero_grad()
        weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        steps.append(Step(loss, norm.item(), grads, weights, None if router_weight is None else router_loss))
    return steps


def _balance(model, router_logits):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    top_k = model.config.num_experts_per_tok
    return torch.stack([load_balancing_loss_func((one,), one.shape[-1], top_k) for one in router_logits]).mean()
