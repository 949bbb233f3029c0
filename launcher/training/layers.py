"""What is done to the model around the plugins' work, for training and for planning alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import mark_dynamic, set_up_compiler
from launcher.models.exact_draws import ExactDraws
from launcher.models.hooks import map_input, map_output
from launcher.training.adapter_check import watch_adapters_in_mixers
from launcher.training.applying import apply_plugins
from launcher.training.attention import attend_by_document
from launcher.training.dropout import is_exact
from launcher.training.job import Job
from launcher.training.mixers import make_preludes, mix_by_document
from launcher.training.recompute import recompute
from launcher.training.router import RouterLoss

# All layers share one function, which is compiled for each kind of layer, for evaluation, and for varying lengths.
_COMPILATIONS = 64


def prepare_model(job: Job) -> RouterLoss | None:
    """Compilation and recomputation go inside each layer, so that hooks on the layer run once and uncompiled."""
    train = job.config.train
    preludes = make_preludes(job)
    if is_exact(job.config, job.layout.degrees, job.blueprint, job.layout.plugins):
        # Cache it now, since it must be found before anything wraps the attention functions.
        job.blueprint.plain_attention  # noqa: B018
        job.exact_draws = ExactDraws(job.model, job.blueprint.draws.sites, job.task.random_keys, job.groups.device)
        job.exact_draws.guard_idle_dropout(must_be_exact=train.dropout == "exact")
    mix_by_document(job, preludes)
    watch_adapters_in_mixers(job)
    if job.blueprint.frozen and job.layers:
        _end_backward_alike(job)
    attend_by_document(job)
    if job.blueprint.text_model and job.layout.cuts_documents:
        _cut_after_images(job)
    if train.compile:
        set_up_compiler(_COMPILATIONS)
        for layer in job.layers:
            layer.forward = torch.compile(layer.forward, backend=train.compile_backend)
    for name in job.recomputed:
        recompute(job, name)
    router_loss = RouterLoss(job) if job.blueprint.parts.routers else None
    apply_plugins(job)
    if job.exact_draws:
        job.exact_draws.finish(job.blueprint.parts.layers)
    # A loss of the user's own may do what no graph can.
    if train.compile and job.blueprint.trace.reads_tokens and not job.config.loss._target_:
        compiled = torch.compile(job.task.cross_entropy, backend=train.compile_backend)
        job.task.cross_entropy = for_any_count(compiled, counted=2)
    return router_loss


def for_any_count(compiled: Callable[..., Tensor], counted: int) -> Callable[..., Tensor]:
    """A function whose first `counted` arguments change their length with every call, and that compiles only once."""

    def call(*tensors: Tensor) -> Tensor:
        for tensor in tensors[:counted]:
            mark_dynamic(tensor, 0)
        return compiled(*tensors)

    return call


def with_gradient(hidden: Tensor) -> Tensor:
    return hidden.detach().requires_grad_().clone() if torch.is_grad_enabled() and not hidden.requires_grad else hidden


def is_plain_lookup(embedding: nn.Module) -> bool:
    """Whether its backward pass can do without its weights."""
    names = [name for name, _ in embedding.named_parameters()]
    return type(embedding).forward is nn.Embedding.forward and names == ["weight"]


def _cut_after_images(job: Job) -> None:
    def cut(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        assert job.task.batch.cut is not None
        return args, job.task.batch.cut.apply(kwargs)

    job.model.get_submodule(job.blueprint.text_model).register_forward_pre_hook(cut, with_kwargs=True)


def _end_backward_alike(job: Job) -> None:
    """Ranks hold different parameters, yet all must run the backward pass equally far: it has collectives in it."""
    routes = bool(job.blueprint.parts.routers)  # Their balance loss is reported from the backward pass.
    trained = [layer for layer in job.layers if routes or any(one.requires_grad for one in layer.parameters())]
    if len(job.blueprint.parts.stacks) > 1:
        _end_backward_in_each_stack(job, trained)
    elif trained:
        map_input(trained[0], with_gradient)
    else:
        map_output(job.layers[-1], with_gradient)


def _end_backward_in_each_stack(job: Job, trained: list[nn.Module]) -> None:
    """A rank whose rows have no image must go back through the decoder as far as one whose rows have."""
    blueprint = job.blueprint
    *towers, decoder = ([job.model.get_submodule(name) for name in stack] for stack in blueprint.parts.stacks)
    feeding = blueprint.trace.sources(blueprint.trace.calls[blueprint.parts.stacks[-1][0]][0].input)  # type: ignore[arg-type]
    is_fed = any(name in blueprint.shapes and name not in blueprint.frozen for name in feeding)
    if is_fed or any(layer in trained for stack in towers for layer in stack):
        trained = [*trained, decoder[0]]
    for stack in (*towers, decoder):
        if first := next((layer for layer in stack if layer in trained), None):
            map_input(first, with_gradient)
    map_output(decoder[-1], with_gradient)
