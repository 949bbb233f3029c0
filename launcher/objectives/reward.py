"""A reward model, by the Bradley-Terry loss on the score of each row's last token (https://arxiv.org/abs/2203.02155)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from launcher.objectives.base import Objective
from launcher.objectives.outputs import Outputs, Rows


class Reward(Objective):
    rows_per_example = 2
    metrics = ("margin", "accuracy")

    def weight(self, batch: Rows) -> float:
        return len(batch) // 2

    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        scores = outputs.last_logits()[:, 0]
        margins = scores[0::2] - scores[1::2]
        outputs.log("margin", margins)
        outputs.log("accuracy", margins > 0)
        return -logsigmoid(margins).sum()


OBJECTIVE = Reward
