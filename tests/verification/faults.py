"""A fault in one module, on one rank or on one device."""

import os

import torch

import launcher


class Fault(launcher.Callback):
    def __init__(self, module, what="output", rank=1, factor=1.5):
        self._module, self._what, self._rank, self._factor = module, what, rank, float(factor)

    def on_start(self, trainer):
        if trainer.groups.rank != self._rank:
            return
        module = trainer.job.model.get_submodule(self._module)
        if self._what == "output":
            module.register_forward_hook(lambda _, args, output: output * self._factor, prepend=True)
        elif self._what == "token":
            module.register_forward_hook(self._scale_last_token, prepend=True)
        elif self._what == "backward":
            module.register_forward_pre_hook(lambda _, args: (_WrongBackward.apply(args[0], self._factor), *args[1:]))
        else:
            module.weight.register_hook(lambda gradient: gradient * self._factor)

    def _scale_last_token(self, module, args, output):
        factors = torch.ones_like(output)
        factors[-1, -1] = self._factor
        return output * factors


class _WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values, factor):
        context.factor = factor
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


class _Activation(torch.nn.Module):
    def forward(self, values):
        is_faulty = os.environ.get("LOCAL_RANK", "none") == os.environ.get("FAULTY_DEVICE")
        return values.tanh() * (1.01 if is_faulty else 1.0)


def classifier():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), _Activation(), torch.nn.Linear(8, 3))


def points():
    inputs = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, torch.arange(24) % 3)
