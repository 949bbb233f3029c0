"""One run whose every step is on another layout, resumed from the last one's checkpoint, against plain optimizers."""

from pathlib import Path

import torch
import transformers

from launcher.training.checkpointing import Checkpointing
from tests.parity.harness import (
    CLIP,
    SEQ_LEN,
    assemble,
    assert_close,
    model_folder,
    on_same_ranks,
    parity_config,
    pieces,
)
from tests.parity.models import VOCAB
from tests.parity.reference import train_plainly, uneven_rows

BATCH, LR, STEPS_EACH, MOST_STEPS = 4, 0.02, 2, 24


def config_of(model, words, folder):
    words = f"optim.lr={LR} optim.eps=1e-8 run.dir={folder} {words}"
    return parity_config(model_folder(model), words, BATCH, MOST_STEPS, optim="adamw")


def _resume_train_and_save(trainer, prepare):
    torch.set_num_threads(1)
    if prepare:
        prepare(trainer)
    checkpointing, steps = Checkpointing(Path(trainer.config.run.dir)), []
    checkpointing.resume(trainer)
    for _ in range(STEPS_EACH):
        grads = []
        metrics = trainer.train_step(lambda held, into=grads: into.extend(pieces(held, "grad")))
        steps.append((metrics["grad_norm"], grads, pieces(trainer.state(), "weight")))
    checkpointing.save_now(trainer)
    checkpointing.close()
    return steps


def run_relay(model, settings, layouts, folder, prepare=None):
    """Each step's gradient norm, whole gradients and whole new weights."""
    folder.mkdir(exist_ok=True)
    configs = [config_of(model, f"{settings} {layout}", folder) for layout in layouts]
    steps = []
    for ranks in on_same_ranks(configs, _resume_train_and_save, prepare, timeout=280):
        for seen in zip(*ranks, strict=True):
            norms, grads, weights = zip(*seen, strict=True)
            steps.append((norms[0], assemble(grads), assemble(weights)))
    return steps


class _OnTheirGradients:
    """Adam and Muon magnify rounding, so the plain optimizers get the ranks' gradients, which are checked apart."""

    def __init__(self, named, make, steps):
        self._named, self._steps = named, iter(steps)
        self._grads = {name: torch.zeros_like(weight) for name, weight in named.items()}

        def tensor(name, index=...):
            view = named[name].detach()[index]
            view.grad = self._grads[name][index]
            return view

        self._optimizers = make({name: weight.shape for name, weight in named.items()}, tensor)

    def step(self):
        norm, grads, _ = next(self._steps)
        for name, grad in grads.items():
            self._grads[name].copy_(grad * min(1.0, CLIP / (norm + 1e-6)))
        for optimizer in self._optimizers:
            optimizer.step()

    def zero_grad(self):
        for weight in self._named.values():
            weight.grad = None


def assert_same_updates(model, steps, make):
    """`make(shapes, tensor)` gives the plain optimizers, where `tensor(name, index)` is a weight or a part of one."""
    path, rows = model_folder(model), uneven_rows(BATCH * MOST_STEPS, SEQ_LEN, VOCAB)
    start = {
        name: one.detach() for name, one in transformers.AutoModelForCausalLM.from_pretrained(path).named_parameters()
    }
    expected = train_plainly(
        path,
        [rows[n * BATCH : (n + 1) * BATCH] for n in range(len(steps))],
        lambda weights: _OnTheirGradients(dict(zip(start, weights, strict=True)), make, steps),
        None,
    )
    ours = theirs = start
    for number, ((_, grads, weights), plain) in enumerate(zip(steps, expected, strict=True), 1):
        assert_close(grads, plain.grads, f"step {number}: the gradient")
        updates = (
            {name: new[name] - old[name] for name in start} for new, old in ((weights, ours), (plain.weights, theirs))
        )
        assert_close(*updates, f"step {number}: the update")
        ours, theirs = weights, plain.weights
