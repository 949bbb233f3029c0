"""Each operation on strips, on real ranks, against torch's own on the whole tensor: its result and every gradient."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from launcher.cluster import run_ranks
from launcher.comm.groups import connect
from launcher.config import compose
from launcher.plugins.spatial.apply import _ranks_of, in_strips
from launcher.plugins.spatial.checks import _without_peers
from launcher.plugins.spatial.strips import NotAcrossTheCut
from tests.parity.harness import TOLERANCE, on_test_device, prepare_rank


class Doing(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def with_weights(module):
    for weight in module.parameters():
        nn.init.normal_(weight)
    return module


def windows(chance, dims):
    """Random settings, with kernels that may reach past a whole strip."""

    def each(low, high):
        return [chance.randint(low, high) for _ in range(dims)]

    def of(name):
        return getattr(nn, f"{name}{dims}d")

    kernel, stride, dilation, groups = each(1, 5), each(1, 4), each(1, 3), chance.choice([1, 2, 4])
    half, ceil = [chance.randint(0, size // 2) for size in kernel], chance.random() < 0.5
    mode = chance.choice(["reflect", "replicate", "circular"])
    yield of("Conv")(4, 8, kernel, stride, each(0, 6), dilation, groups)
    yield of("Conv")(4, 4, kernel, 1, chance.choice(["same", "valid"]), dilation, groups, bias=False)
    yield of("Conv")(4, 4, kernel, stride, each(0, 9), dilation, padding_mode=mode)
    more = [chance.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    yield of("ConvTranspose")(4, 8, kernel, stride, each(0, 4), more, groups, dilation=dilation)
    yield of("MaxPool")(kernel, stride, half, dilation, ceil_mode=ceil)
    yield of("AvgPool")(kernel, stride, half, ceil, chance.random() < 0.5)
    yield of("AdaptiveAvgPool")(each(1, 5))
    # Rounding makes equal values, of which only one may get the gradient.
    yield Doing(lambda x, pool: pool(x - x.detach() + x.detach().round()), of("AdaptiveMaxPool")(each(1, 5)))
    yield of("ConstantPad")([chance.randint(-3, 12) for _ in range(2 * dims)], 0.5)
    yield with_weights(nn.GroupNorm(groups, 4))
    yield with_weights(of("InstanceNorm")(4, affine=ceil))
    for mode in ("nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[dims - 1], "bicubic")[
        : 4 if dims == 2 else 3
    ]:
        corners = None if "nearest" in mode else chance.random() < 0.5
        yield nn.Upsample(size=tuple(each(1, 40)), mode=mode, align_corners=corners)
        yield nn.Upsample(scale_factor=chance.choice([0.5, 1.7, 2, 3]), mode=mode, align_corners=corners)


def others():
    def in_place(x):
        hidden = x * 2
        same = hidden
        hidden += x
        hidden[:, :2].mul_(3)
        return F.relu(same, inplace=True)

    def by_pixel(x, norm, linear):
        return linear(norm(x.permute(0, 2, 3, 1))).movedim(-1, 1)

    yield Doing(in_place)
    yield Doing(by_pixel, with_weights(nn.LayerNorm(4)), nn.Linear(4, 3))
    yield Doing(lambda x, conv: x * conv(x.mean((2, 3), keepdim=True)).sigmoid().expand_as(x), nn.Conv2d(4, 4, 1))
    yield Doing(lambda x: x * torch.arange(x.shape[-1], device=x.device) / x.size(3) - x.sum() / x.numel())
    yield Doing(lambda x: torch.cat([x.max(1, keepdim=True).values, x.mean(1)[:, None], *x.chunk(2, 1)], 1))
    yield Doing(lambda x: x[..., 1:, 7:] - x[:, :, :-1].narrow(3, 0, x.shape[3] - 7) + x[0, 1, 2, 3:-4])
    yield Doing(lambda x: torch.where(x > 0, 1 - x, x**2).softmax(1) + F.normalize(x) * x.var(2, keepdim=True))
    yield Doing(lambda x: F.glu(x.transpose(1, 3).double(), -1).sum(2).type_as(x).cumsum(0))
    yield Doing(lambda x, norm: norm(x + 30), with_weights(nn.GroupNorm(2, 4)))
    yield Doing(lambda x: x.mean(axis=1, keepdims=True) * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.99))
    yield with_weights(nn.PReLU(4))
    yield with_weights(nn.BatchNorm2d(4)).eval()
    yield nn.AvgPool2d(3, 2, 1, divisor_override=2)
    yield nn.AdaptiveAvgPool2d((1, None))
    yield nn.Conv2d(4, 4, (1, 19), stride=3)
    yield from (nn.Dropout(0.3), nn.Dropout2d(0.5))


def cases(rounds):
    chance = random.Random(0)
    for index in range(rounds):
        dims = 1 + index % 3
        for module in windows(chance, dims):
            yield module, (2, 4, *[13] * (dims - 1), chance.randint(13, 24))
    for module in others():
        yield module, (2, 4, 5, 20)
    for corners in (False, True):  # At this width, a position that is rounded differently would show.
        yield nn.Upsample(scale_factor=3, mode="linear", align_corners=corners), (1, 1, 50_001)


def errors(placement, config, rounds):
    prepare_rank(placement)
    torch.manual_seed(0)
    found = []
    with connect(config, placement, ["sep"]) as groups:
        group = groups["sep"]
        for index, (module, shape) in enumerate(cases(rounds)):
            x = torch.randn(shape).to(groups.device).requires_grad_()
            leaves = [x, *module.to(groups.device).parameters()]
            torch.manual_seed(index)
            whole = module(x)
            torch.manual_seed(index)
            split = in_strips(partial(_ranks_of, group), module, x)
            assert split.shape == whole.shape, module
            grad = torch.randn_like(whole)
            terms = [one.contiguous() for one in torch.autograd.grad(split, leaves, grad / group.size())]
            for term in terms:
                torch.distributed.all_reduce(term, group=group)
            pairs = zip([split, *terms], [whole, *torch.autograd.grad(whole, leaves, grad)], strict=True)
            found += [(f"{index}: {module} on {shape}", ((a - b).norm() / b.norm()).item()) for a, b in pairs]
    return found


@pytest.mark.parametrize(("ranks", "rounds"), [(3, 3), pytest.param(5, 24, marks=pytest.mark.slow)])
def test_every_operation_gives_what_it_gives_on_the_whole(ranks, rounds):
    config = on_test_device(compose([f"parallel.sep={ranks}", "cluster.device=cpu", "cluster.backend=gloo"]))
    for found in run_ranks(errors, config, rounds, ranks=ranks, timeout=240):
        assert len(found) > 16 * rounds
        assert [(case, error) for case, error in found if not error <= TOLERANCE] == []


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def changes_a_slice(x):
    hidden = x * 2
    hidden[..., :5].mul_(0)
    return hidden


def changes_what_was_sliced(x):
    hidden = x * 2
    part = hidden[..., :5]
    hidden += 1
    return part


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.flatten(2), "flatten is not known"),
        (lambda x: x.roll(1, -1), "roll is not known"),
        (lambda x: x @ x.new_ones(12, 12), "matmul is not known"),
        (torch.fft.rfft, "fft_rfft is not known"),
        (lambda x: x.data, "data is not known"),
        (lambda x: x.softmax(-1), "softmax over the split dim"),
        (lambda x: x.amax((2, 3)), "amax over the split dim"),
        (lambda x: x.std(), "std over the split dim"),
        (nn.LayerNorm(12), "layer_norm over the split dim"),
        (nn.Linear(12, 12), "linear over the split dim"),
        (nn.BatchNorm2d(4, track_running_stats=False), "batch_norm with the statistics of the batch"),
        (nn.LPPool2d(2, 2), "lp_pool2d is not known"),
        (nn.MaxPool2d(2, return_indices=True), "max_pool2d_with_indices is not known"),
        (nn.Upsample(scale_factor=0.5, mode="area"), "interpolate in the mode area"),
        (lambda x: torch.cat([x, x], -1), "cat along the split dim"),
        (lambda x: x.chunk(2, 3), "chunk along the split dim"),
        (lambda x: x.chunk(2, axis=-1), "chunk along the split dim"),
        (lambda x: x[..., ::2], "with a step along the split dim"),
        (lambda x: x[x > 0], "with anything but numbers and slices"),
        (lambda x: x + x.transpose(2, 3), "add of tensors that are split along different dims"),
        (lambda x: F.max_pool2d(x.transpose(2, 3), 2), "no longer its last"),
        (lambda x: F.conv2d(x, x), "conv2d with a split weight"),
        (lambda x: x.register_hook(print), "register_hook is not known"),
        (Doubled.apply, "inside an autograd.Function"),
        (nn.ReLU(inplace=True), "relu changes in place"),
        (lambda x: torch.zeros(x.shape).add_(x), "add_ changes in place"),
        (changes_a_slice, "mul_ changes in place"),
        (changes_what_was_sliced, "add_ changes in place"),
    ],
)
def test_what_is_not_known_to_be_exact_is_refused_by_name(function, named):
    with pytest.raises(NotAcrossTheCut, match=named):
        in_strips(partial(_without_peers, 3), function, torch.randn(2, 4, 12, 12, requires_grad=True))
