"""The masks and the noise themselves."""

from itertools import combinations

import pytest
import torch

from launcher.attention import dropout as attention_dropout
from launcher.attention import fused
from launcher.attention.dropout import AttentionDropout, DroppingWeights
from launcher.config import compose
from launcher.models.exact_draws import _Redirecting
from launcher.randomness.keys import counting_keys, kept_elements, keys_of, uniform_elements
from launcher.randomness.operations import OPERATIONS, UNSEEN_WHEN_COMPILED, Chance
from tests.parity.harness import expand, on_ranks

CPU = torch.device("cpu")
SIGMAS = 5


def _correlation(one, other):
    """In standard deviations of that of independent masks."""
    pair = torch.stack([torch.as_tensor(mask).flatten().double() for mask in (one, other)])
    return abs(pair.corrcoef()[0, 1].item()) * pair.shape[1] ** 0.5


def _masks_of_two_steps(trainer):
    seen = []
    for layer in trainer.job.model.transformer.h:
        for drop in (layer.attn.resid_dropout, layer.mlp.dropout):
            drop.register_forward_hook(lambda module, args, result: seen.extend((result == 0).numpy()))
    trainer.train_step()
    trainer.train_step()
    return seen


def test_a_run_drops_at_the_rate_and_independently_between_samples_places_and_steps():
    sizes = " ".join(f"model.config.{one}" for one in ("n_layer=2", "n_embd=128", "n_head=4", "vocab_size=256"))
    words = f"model=gpt2 model.pretrained=false model.tokenizer=bytes {sizes} model.config.attn_pdrop=0.0"
    config = compose(expand(f"{words} data.seq_len=128 train.global_batch=4 train.micro_batch=2 cluster.device=cpu"))
    (masks,) = on_ranks(config, _masks_of_two_steps)
    assert len(masks) == 2 * 4 * 4
    assert all(abs(mask.mean() - 0.1) < SIGMAS * (0.09 / mask.size) ** 0.5 for mask in masks)
    assert max(_correlation(*pair) for pair in combinations(masks, 2)) < SIGMAS


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_a_mask_has_no_pattern_between_its_tokens_or_its_features(rate):
    size = 512
    (mask,) = ~kept_elements(keys_of(0, CPU, 1), keys_of(0, CPU, 2), [None, None], [size, size], rate)
    centred = (mask.double() - rate) / (rate * (1 - rate)) ** 0.5
    assert abs(centred.mean()) * size < SIGMAS
    # A pattern of low rank would raise the largest singular value above that of torch's own masks.
    theirs = torch.rand(8, size, size, generator=torch.Generator().manual_seed(0)) < rate
    largest = [torch.linalg.matrix_norm(masks.float() - rate, 2).max() for masks in (mask, theirs)]
    assert largest[0] < 1.02 * largest[1]
    assert _correlation(mask[:, 1:], mask[:, :-1]) < SIGMAS and _correlation(mask[1:], mask[:-1]) < SIGMAS
    above = torch.ones_like(mask).triu(1)
    assert _correlation(mask[above], mask.T[above]) < SIGMAS
    # A product of keys might tie the four corners of a rectangle together.
    corners = centred[::2, ::2] * centred[1::2, ::2] * centred[::2, 1::2] * centred[1::2, 1::2]
    assert rate < 0.1 or abs(corners.mean()) * size / 2 < SIGMAS


def test_a_rate_of_one_keeps_nothing():
    assert not kept_elements(keys_of(0, CPU), keys_of(1, CPU), [None], [1000], 1.0).any()


class _Keyed(Chance):
    def kept(self, shape, rate, of):
        return kept_elements(keys_of(range(shape[0]), CPU), keys_of(0, CPU, 1), [None] * 2, shape[1:], rate)

    def uniform(self, shape):
        return uniform_elements(keys_of(range(shape[0]), CPU), keys_of(0, CPU, 1), [None] * 2, shape[1:])


each_operation = pytest.mark.parametrize(
    ("operation", "more"),
    [
        (torch.nn.functional.dropout, (0.3,)),
        (torch.nn.functional.dropout1d, (0.3,)),
        (torch.rand_like, ()),
        (torch.randn_like, ()),
        (torch.bernoulli, ()),
        (torch.Tensor.bernoulli_, (0.2,)),
        (torch.Tensor.uniform_, (-1.0, 3.0)),
        (torch.Tensor.normal_, (1.0, 2.0)),
        (torch.Tensor.exponential_, (4.0,)),
    ],
)


@each_operation
def test_each_operation_has_the_distribution_of_torchs(operation, more):
    torch.manual_seed(0)
    given = torch.full((200, 200, 2), 0.6)
    ours, theirs = OPERATIONS[operation](_Keyed(), given.clone(), *more), operation(given.clone(), *more)
    points = theirs.quantile(torch.linspace(0.01, 0.99, 21)) + 1e-5
    assert ((ours[..., None] < points).float() - (theirs[..., None] < points).float()).mean(
        (0, 1, 2)
    ).abs().max() < 0.015


@pytest.mark.slow
@each_operation
def test_the_compiler_shows_us_each_operation_that_we_leave_to_it(operation, more):
    chance, name = _Keyed(), operation.__name__
    rows, site = keys_of(range(4), CPU), keys_of(0, CPU)
    chance.kept = lambda shape, rate, of: kept_elements(rows, site, [None] * 2, list(shape[1:]), rate)
    chance.uniform = lambda shape: uniform_elements(rows, site, [None] * 2, list(shape[1:]))

    def draw(tensor):
        with _Redirecting(chance):
            return getattr(tensor.clone(), name)(*more) if name.endswith("_") else operation(tensor, *more)

    torch.compiler.reset()
    given = torch.full((4, 9, 9), 0.6)
    compiled = torch.compile(draw, backend="eager", fullgraph=True)(given)
    assert operation in UNSEEN_WHEN_COMPILED or torch.equal(compiled, draw(given))


def _attention(rows, heads, tokens):
    torch.manual_seed(0)
    inputs = [torch.randn(rows, count, tokens, 8, requires_grad=True) for count in (heads, 1, 1)]
    keys = [counting_keys(count, CPU) for count in (heads, tokens, tokens)]
    return inputs, AttentionDropout(0.3, keys_of(0, CPU, 1), keys_of(range(rows), CPU, 2), *keys)


def _by_our_kernel(inputs, dropout):
    return fused.attend(*inputs, None, None, 8**-0.5, dropout=dropout).transpose(1, 2)


def _by_sdpa(inputs, dropout):
    with DroppingWeights(dropout):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, None, 0.3, True, enable_gqa=True)


@pytest.mark.parametrize("attend", [_by_our_kernel, _by_sdpa])
def test_attention_in_blocks_is_attention_with_the_whole_mask_and_keeps_no_scores(attend, monkeypatch):
    monkeypatch.setattr("launcher.attention.blocks._MASKED_QUERIES", 16)
    monkeypatch.setattr("launcher.attention.dropout._BLOCK_QUERIES", 16)
    inputs, dropout = _attention(2, 3, 75)
    query, key, value = inputs
    scores = (query @ key.mT * 8**-0.5).masked_fill(torch.ones(75, 75).triu(1).bool(), -torch.inf)
    expected = scores.softmax(dim=-1) * dropout.kept() / 0.7 @ value

    sizes, saved = [], []
    monkeypatch.setattr(attention_dropout, "kept_elements", lambda *args: _noted(sizes, kept_elements(*args)))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: _noted(saved, tensor), lambda tensor: tensor):
        output = attend(inputs, dropout)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(torch.autograd.grad(output, inputs, grad), torch.autograd.grad(expected, inputs, grad))
    assert max(sizes) <= 2 * 3 * 16 * 75 and max(saved) <= query.numel()


def _noted(sizes, tensor):
    sizes.append(tensor.numel())
    return tensor
