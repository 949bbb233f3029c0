"""Direct preference optimisation (https://arxiv.org/abs/2305.18290), with the losses of IPO and SLiC as variants."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from launcher.objectives.base import Objective
from launcher.objectives.outputs import Outputs, Rows


class Dpo(Objective):
    rows_per_example = 2
    needs_reference = True
    metrics = ("margin", "accuracy", "chosen_reward", "rejected_reward")
    settings = ("beta", "variant")

    def __init__(self, beta: float = 0.1, variant: str = "sigmoid") -> None:
        self.beta, self.variant = beta, variant

    def weight(self, batch: Rows) -> float:
        return len(batch) // 2

    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        # [rows]: each chosen row, and then its rejected one.
        log_ratios = outputs.sequence_sum(outputs.token_logprobs()) - batch["reference"]
        chosen, rejected = self.beta * log_ratios[0::2], self.beta * log_ratios[1::2]
        outputs.log("chosen_reward", chosen)
        outputs.log("rejected_reward", rejected)
        outputs.log("margin", chosen - rejected)
        outputs.log("accuracy", chosen > rejected)
        if self.variant == "hinge":  # https://arxiv.org/abs/2305.10425
            return (1 - (chosen - rejected)).relu().sum()
        if self.variant == "ipo":  # https://arxiv.org/abs/2310.12036, on the mean over a row's tokens.
            means = log_ratios / outputs.sequence_sum(batch["loss_mask"]).clamp(min=1)
            return (means[0::2] - means[1::2] - 1 / (2 * self.beta)).square().sum()
        return -logsigmoid(chosen - rejected).sum()


OBJECTIVE = Dpo
