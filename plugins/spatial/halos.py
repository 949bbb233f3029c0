"""Fetching the columns that a rank needs and others hold. The backward pass sends their gradients home."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .strips import Strip


def overlap(one: range, other: range) -> range:
    start = max(one.start, other.start)
    return range(start, max(start, min(one.stop, other.stop)))


def columns(strip: Strip, wanted: Sequence[range]) -> Tensor:
    """A copy of this rank's entry of `wanted`, which says for each rank which columns of the whole it needs."""
    return torch.cat(_pieces(strip, wanted), strip.cut)


def gather(strip: Strip) -> Tensor:
    return columns(strip, [range(strip.width)] * strip.ranks.count)


def on_window(strip: Strip, wanted: Sequence[range], compute: Callable[[Tensor], Tensor], fill: float = 0) -> Tensor:
    """`compute` of this rank's entry of `wanted`, along the last dim. Beyond the whole's ends the values are `fill`."""
    if list(wanted) == strip.ranks.spans(strip.width):
        return compute(strip.local)
    mine = wanted[strip.ranks.index]
    before, after = len(overlap(mine, range(mine.start, 0))), len(overlap(mine, range(strip.width, mine.stop)))

    def joined(*pieces: Tensor) -> Tensor:
        first, last = (pieces[0].new_full((*pieces[0].shape[:-1], count), fill) for count in (before, after))
        return compute(torch.cat([first, *pieces, last], -1))

    pieces = _pieces(strip, wanted)
    if not torch.is_grad_enabled():
        return joined(*pieces)
    # Only the pieces are kept for the backward pass, since the window is a second copy of the strip. The repeat stops
    # once it has made what is to be saved, so a convolution does not run again.
    return checkpoint(joined, *pieces, use_reentrant=False, preserve_rng_state=False)


def _pieces(strip: Strip, wanted: Sequence[range]) -> list[Tensor]:
    """What earlier ranks hold, what this one holds, and what later ones hold."""
    ranks, cut, me = strip.ranks, strip.cut, strip.ranks.index
    held = ranks.spans(strip.width)

    def own(span: range) -> Tensor:
        span = overlap(span, held[me])
        if span == held[me]:
            return strip.local
        return strip.local.narrow(cut, span.start - held[me].start if span else 0, len(span))

    if all(overlap(span, range(strip.width)) == overlap(span, has) for span, has in zip(wanted, held, strict=True)):
        return [own(wanted[me])]
    # Only neighbours trade anything, unless a kernel reaches past a whole strip. A rank that trades nothing still
    # takes part, and uses its empty result, so that all ranks run the same collectives in the backward pass.
    send = [0 if rank == me else len(overlap(span, held[me])) for rank, span in enumerate(wanted)]
    receive = [0 if rank == me else len(overlap(wanted[me], span)) for rank, span in enumerate(held)]
    outgoing = [own(span) for span, count in zip(wanted, send, strict=True) if count] or [own(range(0))]
    received = ranks.all_to_all(torch.cat([piece.movedim(cut, 0) for piece in outgoing]), send, receive)
    earlier, later = received.movedim(0, cut).split([sum(receive[:me]), sum(receive[me:])], cut)
    return [earlier, own(wanted[me]), later]
