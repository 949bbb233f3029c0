"""Run a layout on real ranks, and hold it against the plain loop."""

import atexit
import json
import os
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from launcher.cluster import run_ranks
from launcher.comm.device import forbid_tf32
from launcher.comm.groups import connect
from launcher.config import compose
from launcher.errors import RequestError
from launcher.topology import resolve_degrees, resolve_topology
from launcher.training.preflight import preflight
from launcher.training.trainer import Trainer, group_kinds
from tests.parity.models import VOCAB, save_model
from tests.parity.reference import train_plainly, uneven_rows

# The references are tiny, and a second thread only spins while ranks use the other cores.
torch.set_num_threads(1)

DEVICE = os.environ.get("LAUNCHER_TEST_DEVICE", "cpu")
AS_HOSTS = "LAUNCHER_TEST_RANKS_AS_HOSTS"
TOLERANCE = 1e-4
STEPS, SEQ_LEN, LR, MOMENTUM, CLIP = 2, 21, 0.5, 0.9, 0.5


@cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="parity-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@cache
def model_folder(model, change=None):
    folder = scratch() / (model + getattr(change, "__name__", ""))
    save_model(model, folder, change)
    return folder


@cache
def rows_file(count, seq_len=SEQ_LEN, vocab=VOCAB):
    path = scratch() / f"rows_{count}_{seq_len}_{vocab}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in uneven_rows(count, seq_len, vocab)))
    return path


@cache
def reference(path, batch, steps, seq_len=SEQ_LEN, vocab=VOCAB, optim="sgd", clip=CLIP):
    rows = uneven_rows(batch * steps, seq_len, vocab)
    optimizers = {
        "sgd": lambda weights: torch.optim.SGD(weights, lr=LR, momentum=MOMENTUM),
        "adamw": lambda weights: torch.optim.AdamW(weights, lr=1e-2, eps=1e-4),
    }
    return train_plainly(path, [rows[n * batch : (n + 1) * batch] for n in range(steps)], optimizers[optim], clip)


def expand(layout):
    """`"mp=2 train.recompute=true"` as overrides: a key with no section is in `parallel`."""
    sections = ("engine", "optim", "data", "model", "lr_schedule", "objective")
    return [
        item if "." in (key := item.split("=")[0]) or key in sections else f"parallel.{item}" for item in layout.split()
    ]


def parity_config(path, layout, batch=4, steps=STEPS, seq_len=SEQ_LEN, vocab=VOCAB, optim="sgd", clip=CLIP):
    optimizers = {"sgd": f"optim.lr={LR} optim.momentum={MOMENTUM}", "adamw": "optim.lr=1e-2 optim.eps=1e-4"}
    common = (
        f"model=hf model.path={path} data=tokens data.path={rows_file(batch * steps, seq_len, vocab)} "
        f"data.seq_len={seq_len} data.shuffle=false train.global_batch={batch} train.steps={steps} "
        f"train.clip_norm={clip} optim={optim} {optimizers[optim]} cluster.device=cpu cluster.timeout=600"
    )
    # Shared memory puts its sums off until they are needed, which would hide one that starts too early.
    if "cluster.backend" not in layout and DEVICE == "cpu":
        common += " cluster.backend=gloo"
    return compose(expand(f"{common} {layout}"))


def on_test_device(config):
    """Under `make test-gpu`: on CUDA, still in fp32 by default, over NCCL if each rank has a GPU or seems to."""
    if DEVICE == "cpu":
        return config
    enough = torch.cuda.device_count() >= resolve_topology(config.parallel).world
    backend = "nccl" if enough or os.environ.get(AS_HOSTS) else "gloo"
    backend = backend if config.cluster.backend == "auto" else config.cluster.backend
    precision = "fp32" if config.train.precision == "auto" else config.train.precision
    cluster = replace(config.cluster, device=DEVICE, backend=backend)
    return replace(config, cluster=cluster, train=replace(config.train, precision=precision))


def prepare_rank(placement):
    forbid_tf32()
    if os.environ.get(AS_HOSTS) and torch.cuda.device_count() < placement.world:
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{placement.rank}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0")


def on_ranks(config, work, *args, timeout=240):
    """`work(trainer, *args)` on each rank of the layout, after the checks that a launch makes."""
    config, topology = on_test_device(config), resolve_topology(config.parallel)
    preflight(config, topology)
    return run_ranks(_with_trainer, config, work, args, ranks=topology.world, timeout=timeout)


def _with_trainer(placement, config, work, args):
    prepare_rank(placement)
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel, placement.world))) as groups:
        trainer = Trainer(config, groups)
        trainer.fill_weights()
        return work(trainer, *args)


def on_same_ranks(configs, work, *args, timeout=900):
    """`on_ranks` for layouts of one size, with one start of the ranks. Results are by layout, then by rank."""
    configs = [on_test_device(config) for config in configs]
    for config in configs:
        preflight(config, resolve_topology(config.parallel))
    (world,) = {resolve_topology(config.parallel).world for config in configs}
    return list(zip(*run_ranks(_with_each, configs, work, args, ranks=world, timeout=timeout), strict=True))


def _with_each(placement, configs, work, args):
    return [_with_trainer(placement, config, work, args) for config in configs]


def pieces(held, slot):
    """Copies of the pieces of one slot, as (name, unsplit shape, slices, owned, values)."""
    return [
        (shard.name, shard.shape, piece.box.slices, piece.owned, view.float().cpu().numpy().copy())
        for kind, shard, tensor in held
        if kind == slot
        for piece, view in shard.views(tensor)
    ]


def record_steps(trainer, prepare=None):
    if prepare:
        prepare(trainer)
    steps = []
    for _ in range(trainer.config.train.steps):
        grads = []
        metrics = trainer.train_step(lambda held, into=grads: into.extend(pieces(held, "grad")))
        steps.append((metrics, grads, pieces(trainer.state(), "weight")))
    return steps


def assemble(pieces_by_rank):
    """Whole tensors. Each element must have exactly one owner, and its other copies must equal the owner's."""
    everything = [piece for rank in pieces_by_rank for piece in rank]
    tensors = {name: torch.zeros(shape) for name, shape, *_ in everything}
    owners = {name: torch.zeros(tensor.shape, dtype=torch.int8) for name, tensor in tensors.items()}
    for name, _, slices, owned, values in everything:
        if owned:
            tensors[name][slices] = torch.from_numpy(values)
            owners[name][slices] += 1
    for name, count in owners.items():
        assert (count == 1).all(), f"{name} has elements with {count.unique().tolist()} owners"
    for name, _, slices, _, values in everything:
        copy, owned = torch.from_numpy(values), tensors[name][slices]
        assert (copy - owned).abs().max() <= 1e-6 * tensors[name].abs().max(), f"the copies of {name} differ"
    return tensors


def assert_close(actual, expected, what, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    # A key bias has no true gradient, only rounding noise, so each is held to a thousandth of the largest at least.
    floor = 1e-3 * max(tensor.double().norm() for tensor in expected.values())
    for name, tensor in expected.items():
        error = ((actual[name] - tensor).double().norm() / max(tensor.double().norm(), floor)).item()
        assert error <= tolerance, f"{what} of {name} is off by {error:.2e}"


def assert_same_steps(ranks, expected, tolerance=TOLERANCE):
    assert all(len(steps) == len(expected) for steps in ranks)
    for index, step in enumerate(expected):
        metrics, grads, weights = zip(*(steps[index] for steps in ranks), strict=True)
        assert_close(assemble(grads), step.grads, f"step {index + 1}: the gradient", tolerance)
        assert_close(assemble(weights), step.weights, f"step {index + 1}: the value", tolerance)
        for seen in metrics:
            assert seen["loss"] == pytest.approx(step.loss, rel=tolerance)
            assert seen["grad_norm"] == pytest.approx(step.grad_norm, rel=tolerance)
            if step.router_loss is not None:
                assert seen["router_loss"] == pytest.approx(step.router_loss, rel=tolerance)


def assert_parity(
    model, layout, batch=4, steps=STEPS, tolerance=TOLERANCE, prepare=None, change=None, timeout=240, **options
):
    """The loss, the norm, and every parameter's gradient and new value, at every step."""
    path = model_folder(model, change)
    ranks = on_ranks(parity_config(path, layout, batch, steps, **options), record_steps, prepare, timeout=timeout)
    assert_same_steps(ranks, reference(path, batch, steps, **options), tolerance)
    return ranks


def refusal(model, layout, **options):
    """The message with which a launch is refused."""
    config = parity_config(model_folder(model), layout, **options)
    with pytest.raises(RequestError) as error:
        preflight(config, resolve_topology(config.parallel))
    return str(error.value)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
