"""A fused kernel may be handed a linear layer's weight, and would then leave that layer's adapter out."""

from typing import Any

import torch
from torch import nn

from launcher.errors import RunError
from launcher.shards.model_plan import parents
from launcher.training.job import Job


def watch_adapters_in_mixers(job: Job) -> None:
    """Such kernels run on GPUs only, so no trace before launch shows them. The first pass of training does."""
    for mixer in job.blueprint.plan.mixers:
        called = job.blueprint.trace.calls
        if adapted := [name for name in job.blueprint.adapted if name in called and mixer.name in parents(name)]:
            _watch(job.model, mixer.name, adapted)


def _watch(model: nn.Module, mixer: str, adapted: list[str]) -> None:
    missing = {model.get_submodule(name): name for name in adapted}

    @torch.compiler.disable
    def note(module: nn.Module, args: Any) -> None:
        if module.training:
            missing.pop(module, None)

    @torch.compiler.disable
    def check(module: nn.Module, args: Any, result: Any) -> None:
        if not module.training:
            return
        if missing:
            raise RunError(
                f"{mixer} hands the weight of {min(missing.values())} to a fused kernel, which leaves its adapter out; "
                "name the other layers in model.lora.target_modules"
            )
        for hook in hooks:
            hook.remove()

    hooks = [module.register_forward_pre_hook(note) for module in missing]
    hooks.append(model.get_submodule(mixer).register_forward_hook(check))
