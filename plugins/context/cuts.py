"""Which tokens of a row each sep and cp rank runs, and whether they share out the heads of a mixer."""

import numpy as np

from launcher.toolkit import Degrees, Mixer, ModelPlan


def zigzag(length: int, ranks: int, rank: int) -> list[range]:
    """An early and a late chunk of the sequence, so that causal attention costs every rank the same."""
    if ranks == 1:
        return [range(length)]
    chunk = length // (2 * ranks)
    return [range(index * chunk, (index + 1) * chunk) for index in (rank, 2 * ranks - 1 - rank)]


def my_tokens(cp: int, cp_rank: int, sep: int, sep_rank: int, length: int) -> np.ndarray:
    tokens = np.concatenate([np.arange(span.start, span.stop) for span in zigzag(length, cp, cp_rank)])
    return np.split(tokens, sep)[sep_rank]


def shares_heads(mixer: Mixer, plan: ModelPlan, degrees: Degrees) -> bool:
    """Whether each sep and cp rank can take some of the heads that mp has left it."""
    block, ranks, mp = plan.block_of(mixer), degrees.sep * degrees.cp, degrees.mp
    if block is None or block.norms:
        return False
    if block.heads is None:
        return all(section["units"] // mp >= ranks for sections in block.sections.values() for section in sections)
    queries, keys = block.heads.queries, block.heads.keys
    is_regular = queries % mp == 0 and (keys % mp == 0 or mp % keys == 0)
    return is_regular and queries // mp >= ranks
