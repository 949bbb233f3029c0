"""Distillation (https://arxiv.org/abs/1503.02531): the student learns the teacher's distribution at each token."""

from torch import Tensor

from launcher.errors import Problem, RequestError
from launcher.objectives.base import Objective
from launcher.objectives.outputs import LogitsChunk, Outputs, Rows


class Distill(Objective):
    settings = ("teacher", "temperature")

    def __init__(self, teacher: str | None, temperature: float = 1.0) -> None:
        if not teacher:
            raise RequestError(Problem("objective.teacher", "is not set", "name a hub id or a folder"))
        self.teacher, self.temperature = teacher, temperature

    def loss(self, outputs: Outputs, batch: Rows) -> Tensor:
        return outputs.token_loss(self._divergence)

    def _divergence(self, chunk: LogitsChunk) -> Tensor:
        assert chunk.teacher_logits is not None
        # [tokens, words]
        student = chunk.vocabulary.log_softmax(chunk.logits.float() / self.temperature)
        teacher = chunk.vocabulary.log_softmax(chunk.teacher_logits.float() / self.temperature)
        # The square keeps the size of the gradient as the temperature changes.
        return self.temperature**2 * chunk.vocabulary.total(teacher.exp() * (teacher - student)).sum()


OBJECTIVE = Distill
