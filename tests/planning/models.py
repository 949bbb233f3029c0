"""Models of a user's own, for plans."""

from torch import nn


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, hidden):
        return hidden + self.linear(hidden).relu()


class WithTiedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(5)))
        self.layers[1].linear.weight = self.layers[0].linear.weight
        self.head = nn.Linear(32, 2)

    def forward(self, hidden):
        return self.head(self.layers(hidden))
