"""Two plugins on one module compose, or the second is refused. Neither is dropped in silence."""

from functools import partial

import pytest
import torch

import launcher
from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.errors import RequestError
from launcher.plugin import plugins_for
from launcher.topology import resolve_degrees
from launcher.training.trainer import Trainer, group_kinds
from tests.parity.harness import STEPS, assert_same_steps, model_folder, parity_config, record_steps, reference


class Changes(launcher.Plugin):
    def __init__(self, order, change):
        self.order, self.apply = order, change


def _wrap(name, job):
    """Doubles the module's output, and halves it again in a hook. With either one gone or repeated, parity fails."""
    module = job.model.get_submodule(name)

    def scaled(factor, output):
        if isinstance(output, torch.Tensor):
            return output * factor
        output.last_hidden_state = output.last_hidden_state * factor
        return output

    forward = module.forward
    module.forward = lambda *args, **kwargs: scaled(2, forward(*args, **kwargs))
    module.register_forward_hook(lambda module, args, output: scaled(0.5, output))


def _replace(name, job):
    module = job.model.get_submodule(name)
    module.forward = partial(type(module).forward, module)


def _own_sync(job):
    job.make_sync = launcher.training.replicas.Replicas


def _train(placement, config, changes):
    degrees = resolve_degrees(config.parallel)
    plugins = sorted([*plugins_for(config, degrees), *(Changes(*one) for one in changes)], key=lambda one: one.order)
    with connect(config, placement, group_kinds(config, degrees)) as groups:
        trainer = Trainer(config, groups, plugins)
        trainer.fill_weights()
        trainer.job.task.chunk_logits = 5 * trainer.job.task.local_vocab
        return record_steps(trainer)


def train(layout, *changes):
    config = parity_config(model_folder("llama"), layout)
    return run_ranks(_train, config, changes, ranks=resolve_degrees(config.parallel).world, timeout=120)


def test_wrappers_survive_the_loss_in_chunks_and_deferred_weight_gradients():
    wrappers = [(5, "model"), (5, "model.layers.0.mlp.up_proj"), (70, "model.layers.0.mlp.down_proj"), (6, "model")]
    ranks = train("pp=2 schedule=zero_bubble", *((order, partial(_wrap, name)) for order, name in wrappers[:2]))
    assert_same_steps(ranks, reference(model_folder("llama"), 4, STEPS))
    ranks = train("train.recompute=selective", *((order, partial(_wrap, name)) for order, name in wrappers))
    assert_same_steps(ranks, reference(model_folder("llama"), 4, STEPS))


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        (
            "dp=1",
            [(1, partial(_wrap, "model.norm")), (2, partial(_replace, "model.norm"))],
            "replaces the forward of model.norm, and so would undo the work of Changes",
        ),
        (
            "train.recompute=true",
            [(1, partial(_replace, "model.layers.1"))],
            "work of train.compile or train.recompute",
        ),
        ("sharding=2", [(70, _own_sync)], "replaces job.make_sync, and so would undo the work of ShardingPlugin"),
    ],
)
def test_a_plugin_that_would_drop_anothers_work_is_refused(layout, changes, message):
    with pytest.raises(RequestError, match=message):
        train(layout, *changes)
