"""The embedding, the head and the loss, each on this rank's words. Cross-entropy never gathers full logits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher import Job
from launcher.toolkit import even_ranges
from launcher.toolkit.runtime import Vocabulary, collectives, regions

from .blocks import enter_block


def split_vocabulary(job: Job) -> None:
    group = job.groups["mp"]
    embedding = job.model.get_submodule(job.blueprint.parts.embedding)
    table = embedding.base_layer if job.blueprint.parts.embedding in job.blueprint.adapted else embedding
    words = even_ranges(table.num_embeddings, group.size())[group.rank()]
    table.num_embeddings = len(words)
    if table.padding_idx is not None:
        table.padding_idx = table.padding_idx - words.start if table.padding_idx in words else None
    embedding.forward = partial(_embed, embedding.forward, words, group)

    enter_block(job, job.blueprint.parts.head or "", by_sequence=False)
    shares = even_ranges(job.blueprint.trace.logits.shape[-1], group.size())
    vocabulary = job.task.vocabulary = SplitVocabulary(shares, group)
    if job.config.loss._target_:
        job.task.cross_entropy = partial(_on_all_words, job.task.cross_entropy, vocabulary)
        return
    job.task.local_vocab = len(shares[0])
    job.task.cross_entropy = partial(_cross_entropy, shares[group.rank()], group)


def _embed(forward: Any, words: range, group: ProcessGroup, input_ids: Tensor) -> Tensor:
    local, foreign = _local_ids(input_ids, words)
    # [rows, tokens, width], which is zero on all ranks but the one that has the word.
    return regions.reduce_from_region(forward(local).masked_fill(foreign[..., None], 0), group)


class SplitVocabulary(Vocabulary):
    def __init__(self, shares: list[range], group: ProcessGroup) -> None:
        self._shares, self._words, self._group = shares, shares[group.rank()], group

    def log_softmax(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        # Each rank uses the normaliser for its own words, so its gradient is a sum over the ranks.
        return logits - regions.copy_to_region(self._normaliser(logits), self._group)[:, None]

    def total(self, values: Tensor) -> Tensor:
        return regions.reduce_from_region(values.sum(dim=-1), self._group)

    def logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits, (local, foreign) = logits.float(), _local_ids(targets, self._words)
        picked = logits.gather(1, local[:, None]).masked_fill(foreign[:, None], 0)
        return self.total(picked) - self._normaliser(logits)

    def whole(self, logits: Tensor) -> Tensor:
        most = len(self._shares[0])
        padded = torch.nn.functional.pad(logits, (0, most - logits.shape[1]))
        # [tokens, words / mp] -> [tokens, words]
        parts = regions.gather_from_region(padded, self._group, 1).split(most, dim=1)
        return torch.cat([part[:, : len(share)] for part, share in zip(parts, self._shares, strict=True)], dim=1)

    def own_part(self, logits: Tensor) -> Tensor:
        return logits[:, self._words.start : self._words.stop]

    def _normaliser(self, logits: Tensor) -> Tensor:
        # [tokens] -> [mp, tokens] -> [tokens]
        return regions.gather_from_region(logits.logsumexp(dim=1)[None], self._group, 0).logsumexp(dim=0)


def _on_all_words(loss: Any, vocabulary: Vocabulary, logits: Tensor, targets: Tensor) -> Tensor:
    """The user's own loss may need any logit, so it gets them all, a chunk of tokens at a time."""
    return loss(vocabulary.whole(logits), targets)


def _cross_entropy(words: range, group: ProcessGroup, logits: Tensor, targets: Tensor) -> Tensor:
    """Ranks trade two numbers a token: the log-sum-exp of their logits, and the target's logit if they have it."""
    if not torch.compiler.is_compiling():
        return _CrossEntropy.apply(logits, targets, words, group)
    # Written plainly, it fuses into one kernel each way, and no fp32 copy of the logits exists.
    logits = logits.float()
    is_target = torch.arange(words.start, words.stop, device=logits.device) == targets[:, None]
    mine = torch.stack([logits.logsumexp(dim=1), logits.masked_fill(~is_target, 0).sum(dim=1)])
    # [2, tokens] -> [mp, 2, tokens]
    gathered = regions.gather_from_region(mine[None], group, 0)
    return (gathered[:, 0].logsumexp(dim=0) - gathered[:, 1].sum(dim=0)).sum()


def _local_ids(ids: Tensor, words: range) -> tuple[Tensor, Tensor]:
    foreign = (ids < words.start) | (ids >= words.stop)
    return (ids - words.start).masked_fill(foreign, 0), foreign


class _CrossEntropy(torch.autograd.Function):
    """Without a compiler: the same, in one fp32 buffer."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, words: range, group: ProcessGroup) -> Tensor:
        local, foreign = _local_ids(targets, words)
        shift = logits.amax(dim=1, keepdim=True).float()
        exponentials = (logits - shift).exp_()
        picked = logits.gather(1, local[:, None]).float().masked_fill(foreign[:, None], 0)
        # [tokens, 2] -> [mp, tokens, 2]
        gathered = collectives.all_gather(
            torch.cat([shift + exponentials.sum(dim=1, keepdim=True).log(), picked], 1)[None], group
        )
        normaliser, picked = gathered[..., 0].logsumexp(dim=0), gathered[..., 1].sum(dim=0)
        # The gradient is made now, in place: one buffer serves both passes.
        grad = exponentials.mul_((shift - normaliser[:, None]).exp())
        ctx.save_for_backward(grad.scatter_add_(1, local[:, None], -(~foreign[:, None]).float()))
        ctx.dtype = logits.dtype
        return (normaliser - picked).sum()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Any:
        return ctx.saved_tensors[0].mul_(weight).to(ctx.dtype), None, None, None
