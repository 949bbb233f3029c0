"""An objective of your own: GRPO's clipped loss (https://arxiv.org/abs/2402.03300) on stored rollouts.

Each row has the `advantage` of its reply, and the `old_logprobs` of its tokens as they were sampled. From this folder:

launch objective._target_=grpo.Grpo data=tokens data.path=rollouts.jsonl data.seq_len=32 parallel.mp=2 parallel.cp=2
"""

import torch

import launcher


class Grpo(launcher.Objective):
    columns = ("advantage", "old_logprobs")
    metrics = ("clipped",)

    def __init__(self, epsilon: float = 0.2):
        self.epsilon = epsilon

    def weight(self, batch):
        return len(batch)

    def loss(self, outputs, batch):
        mask, advantage = batch["loss_mask"], batch["advantage"][:, None]
        ratio = torch.exp(outputs.token_logprobs() - batch["old_logprobs"])
        plain, clipped = ratio * advantage, ratio.clamp(1 - self.epsilon, 1 + self.epsilon) * advantage
        tokens = outputs.sequence_sum(mask).clamp(min=1)
        outputs.log("clipped", outputs.sequence_sum((clipped < plain) & mask) / tokens)
        return -(outputs.sequence_sum(torch.minimum(plain, clipped) * mask) / tokens).sum()
