"""Which random generators a forward pass draws from."""

import random
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from launcher.randomness.operations import is_one_number


class Generators:
    """Each question is about the time since it was last asked."""

    def __init__(self) -> None:
        self._of_torch, self._of_others = torch.get_rng_state(), _other_states()

    def torch_moved(self) -> bool:
        before, self._of_torch = self._of_torch, torch.get_rng_state()
        return not torch.equal(before, self._of_torch)

    def others_moved(self) -> bool:
        """Those of numpy and of Python."""
        before, self._of_others = self._of_others, _other_states()
        return before != self._of_others

    def draw_uncounted(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Make a draw that `torch_moved` will not report. Ask it beforehand, since earlier draws are forgotten too."""
        result = func(*args, **kwargs)
        self._of_torch = torch.get_rng_state()
        return result


class WatchGenerators(TorchFunctionMode):
    """Single numbers are counted apart, since transformers draws them to skip layers even at a rate of 0."""

    def __init__(self) -> None:
        super().__init__()
        self._generators = Generators()
        self.draws_one_number = self.draws_tensors = self.draws_outside_torch = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_one_number(func, args):
            return func(*args, **(kwargs or {}))
        self.draws_one_number = True
        self.draws_tensors |= self._generators.torch_moved()
        return self._generators.draw_uncounted(func, args, kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.draws_tensors |= self._generators.torch_moved()
        self.draws_outside_torch = self._generators.others_moved()


def _other_states() -> tuple[Any, ...]:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest
