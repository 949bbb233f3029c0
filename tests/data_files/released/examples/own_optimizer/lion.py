"""An optimizer of your own: Lion (Chen et al., 2023). From this folder:

launch optim._target_=lion.Lion optim.args.beta=0.95 optim.lr=1e-3 parallel.sharding=2 train.steps=5
launch verify optim._target_=lion.Lion parallel.sharding=2
"""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, blend=0.9, beta=0.99):
        super().__init__(params, {"lr": lr, "blend": blend, "beta": beta})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["momentum"], group["blend"]).sign()
                weight.sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 1 - group["beta"])
