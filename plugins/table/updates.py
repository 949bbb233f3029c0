"""The optimizers of a table. Each reads and writes only the rows that have a gradient."""

import torch
from torch import Tensor

from launcher import Config


def update_rows(
    optimizer: str, config: Config, weight: Tensor, slots: dict[str, Tensor], rows: Tensor, grad: Tensor, lr: float
) -> None:
    """`rows` are distinct, and `grad` has a row for each."""
    if optimizer == "adagrad":
        # One sum for a whole row, as in FBGEMM's row-wise Adagrad.
        squares = slots["row_squares"].index_select(0, rows) + grad.square().mean(dim=1)
        slots["row_squares"].index_copy_(0, rows, squares)
        grad = grad / (squares.sqrt()[:, None] + config.optim.eps)
    elif optimizer == "adam":
        # As torch.optim.SparseAdam: the moments of other rows stand still, and the correction counts all steps.
        first, second = config.optim.betas
        mean = slots["exp_avg"].index_select(0, rows).lerp_(grad, 1 - first)
        squares = slots["exp_avg_sq"].index_select(0, rows).lerp_(grad.square(), 1 - second)
        slots["exp_avg"].index_copy_(0, rows, mean)
        slots["exp_avg_sq"].index_copy_(0, rows, squares)
        steps = slots["updates"].add_(1).to(torch.float64)
        correction = ((1 - second**steps).sqrt() / (1 - first**steps)).float()
        grad = correction * mean / (squares.sqrt() + config.optim.eps)
    weight.index_copy_(0, rows, weight.index_select(0, rows).sub_(grad, alpha=lr))
