"""Exact dropout for the plain loops, written from its definition. It shares no code with the product."""

import hashlib
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

WORD = 2**64


def _seed(*words):
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=8).digest()) >> 1


def _key(index, seed=0):
    state = (seed + (index + 1) * 0x9E3779B97F4A7C15) % WORD
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % WORD
    state = (state ^ state >> 27) * 0x94D049BB133111EB % WORD
    return state ^ state >> 31 | 1


def uniform(step, row, place, shape):
    """The numbers of one whole, unpadded sample, under the seed 0."""
    numbers = np.array([_key(row, _seed(0, step)) * _key(0, _seed(*place)) % WORD], np.uint64)
    for dim, size in enumerate(shape[1:], start=1):
        salt = dim * 0x0545F4914F6CDD1E % 2**63
        numbers = numbers[..., None] * np.array([_key(index) ^ salt for index in range(size)], np.uint64)
    return torch.from_numpy(numbers.view(np.int64) / float(WORD) + 0.5)


class _Draws(TorchFunctionMode):
    """For a loop that calls the model once a row, in the order of the data, with eager attention."""

    def __init__(self, batch):
        super().__init__()
        self.batch, self.samples, self.running, self.names = batch, -1, [], {}

    def enter(self, module, args):
        if not self.running:
            self.samples += 1
            self.names = {part: name for name, part in module.named_modules()}
        self.running.append([self.names.get(module), 0])

    def leave(self, module, args, result):
        self.running.pop()

    def _next(self, shape, is_attention=False):
        name, drawn = self.running[-1]
        self.running[-1][1] += not is_attention
        place = (name, "attention" if is_attention else drawn)
        return uniform(*divmod(self.samples, self.batch), place, shape)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.dropout and kwargs["training"] and (rate := kwargs["p"]):
            return args[0] * (self._next(args[0].shape, is_attention=args[0].ndim == 4) > rate) / (1 - rate)
        if func is torch.Tensor.uniform_ and self.running:
            return args[0].copy_(args[1] + (args[2] - args[1]) * self._next(args[0].shape))
        return func(*args, **kwargs)


@contextmanager
def exact_dropout(batch):
    draws = _Draws(batch)
    with hooks.register_module_forward_pre_hook(draws.enter), hooks.register_module_forward_hook(draws.leave), draws:
        yield
