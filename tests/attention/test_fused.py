"""The attention operator against plain attention under a mask, and its GPU branches as far as a CPU can run them."""

from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen as torch_varlen

from launcher.attention import blocks, fused, kernels
from launcher.attention.documents import Documents
from tests.parity.harness import DEVICE, assert_close
from tests.parity.watching import Operators

CASES = [(None, None), (None, 5), ([[0, 7, 8, 30], [0]], None), ([[0, 20], [0, 1, 2, 36]], 6)]


def plain_attention(query, key, value, starts, window, scale, softcap=None):
    """[rows, heads, tokens, dim] -> [rows, tokens, heads, dim], and the log-sum-exp."""
    rows, heads, tokens, _ = query.shape
    at = torch.arange(tokens, device=query.device)
    seen = ((at <= at[:, None]) & (at[:, None] - at < (window or tokens))).repeat(rows, 1, 1, 1)
    for row, row_starts in enumerate(starts or []):
        for start in row_starts:
            seen[row, 0, start:, :start] = False
    key, value = (one.repeat_interleave(heads // one.shape[1], dim=1) for one in (key, value))
    scores = scale * query @ key.mT
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~seen, -torch.inf)
    return (scores.softmax(dim=-1) @ value).transpose(1, 2), scores.logsumexp(dim=-1)


def assert_matches_plain_attention(
    starts, window, tokens=37, dtype=torch.float32, sizes=(12, 6), tolerance=1e-5, softcap=None
):
    torch.manual_seed(0)
    shapes = ((6, sizes[0]), (2, sizes[0]), (2, sizes[1]))
    inputs = [torch.randn(2, tokens, heads, size).to(DEVICE, dtype).transpose(1, 2) for heads, size in shapes]
    grad = torch.randn(2, tokens, 6, sizes[1]).to(DEVICE, dtype)
    ours, exact = ([one.to(kind).detach().requires_grad_() for one in inputs] for kind in (dtype, torch.float64))
    output = fused.attend(*ours, starts and Documents.of(starts, tokens, torch.device(DEVICE)), window, 0.3, softcap)
    expected = plain_attention(*exact, starts, window, 0.3, softcap)[0]
    results = [
        (one, *torch.autograd.grad(one, of, grad.to(one.dtype))) for one, of in ((output, ours), (expected, exact))
    ]
    names = ("output", "query", "key", "value")
    assert_close(*(dict(zip(names, each, strict=True)) for each in results), "the result", tolerance)


@pytest.mark.parametrize("softcap", [None, 0.7])
@pytest.mark.parametrize(("starts", "window"), CASES)
def test_matches_plain_attention(starts, window, softcap, monkeypatch):
    monkeypatch.setattr(blocks, "_MASKED_QUERIES", 4)
    assert_matches_plain_attention(starts, window, softcap=softcap)


def _flash_attention(query, key, value, bounds, key_bounds, longest, longest_key, dropout, causal, options):
    """What FlashAttention documents of its variable-length kernel: [tokens, heads, dim], and [heads, tokens]."""
    lengths = [stop - start for start, stop in pairwise(bounds.tolist())]
    assert bounds.dtype == torch.int32 and torch.equal(bounds, key_bounds) and sum(lengths) == len(query)
    assert longest == longest_key == max(lengths) and causal and not dropout and options["window_size_right"] == 0
    window = None if options["window_size_left"] < 0 else options["window_size_left"] + 1
    inputs = (one.transpose(0, 1)[None] for one in (query, key, value))
    output, lse = plain_attention(*inputs, [bounds[:-1].tolist()], window, options["scale"])
    return output[0], lse[0]


class _FlashOnCpus:
    @staticmethod
    def varlen_attention(*args, **options):
        torch.ops.aten._flash_attention_forward(*_on_meta(args), **options)
        return *_flash_attention(*args[:9], options), None, None, None

    @staticmethod
    def varlen_attention_backward(grad, query, key, value, output, lse, *args, **options):
        torch.ops.aten._flash_attention_backward(*_on_meta((grad, query, key, value, output, lse, *args)), **options)
        with torch.enable_grad():
            inputs = [one.detach().requires_grad_() for one in (query, key, value)]
            again, again_lse = _flash_attention(*inputs, *args[:6], options)
            torch.testing.assert_close((output, lse), (again, again_lse))
            return torch.autograd.grad(again, inputs, grad)


def _on_meta(args):
    """torch's own rule for the operator checks the signature."""
    return [arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args]


@pytest.mark.parametrize(("starts", "window"), CASES)
def test_the_variable_length_kernel_is_given_the_right_layout(starts, window, monkeypatch):
    monkeypatch.setattr(kernels, "has_flash", lambda query: True)
    monkeypatch.setattr(fused.varlen, "compat", _FlashOnCpus)
    assert_matches_plain_attention(starts, window)


def test_a_gpu_attends_to_all_documents_in_one_call_with_the_shapes_of_torchs_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    query = torch.empty(2, 4, 37, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    documents = Documents.of(CASES[2][0], 37, query.device)
    with Operators() as operators:
        fused.attend(query, query, query, documents, None, 0.25).sum().backward()
    (forward,), (backward,) = (operators.named(f"_flash_attention_{way}") for way in ("forward", "backward"))
    tokens, bounds = torch.empty(74, 4, 16, dtype=query.dtype, device="meta"), documents.device_bounds
    wanted = torch_varlen.AuxRequest(lse=True)
    output, lse = torch_varlen.varlen_attn(tokens, tokens, tokens, bounds, bounds, 37, 37, return_aux=wanted)
    assert forward.inputs == [(tokens.shape, tokens.dtype)] * 3 + [(bounds.shape, torch.int32)] * 2
    assert backward.inputs[4:6] == [(output.shape, output.dtype), (lse.shape, lse.dtype)]
