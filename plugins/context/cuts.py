"""Which tokens of a row each sep and cp rank runs."""

import numpy as np


def zigzag(length: int, ranks: int, rank: int) -> list[range]:
    """An early and a late chunk of the sequence, so that causal attention costs every rank the same."""
    if ranks == 1:
        return [range(length)]
    chunk = length // (2 * ranks)
    return [range(index * chunk, (index + 1) * chunk) for index in (rank, 2 * ranks - 1 - rank)]


def my_tokens(cp: int, cp_rank: int, sep: int, sep_rank: int, length: int) -> np.ndarray:
    tokens = np.concatenate([np.arange(span.start, span.stop) for span in zigzag(length, cp, cp_rank)])
    return np.split(tokens, sep)[sep_rank]
