"""A model that is not a language model: a small vision transformer learns which way the stripes of an image run.

launch --config-dir conf model=vision parallel.mp=2 parallel.pp=2
"""

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads = heads  # On each mp rank this becomes the number that the rank holds.
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, patches: Tensor) -> Tensor:
        query, key, value = self.qkv(patches).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, patches: Tensor) -> Tensor:
        patches = patches + self.attention(self.norm1(patches))
        return patches + self.mlp(self.norm2(patches))


class VisionTransformer(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, kernel_size=4, stride=4)
        self.places = nn.Parameter(0.02 * torch.randn(9, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.classes = nn.LayerNorm(width), nn.Linear(width, 3)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2) + self.places
        return self.classes(self.norm(self.blocks(patches)).mean(dim=1))


class Stripes:
    """Noisy images of 12 x 12 pixels. The class says whether the stripes run down, across or aslant."""

    def __len__(self) -> int:
        return 3000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        across, down = torch.meshgrid(torch.arange(12.0), torch.arange(12.0), indexing="xy")
        stripes = torch.sin(1.5 * (across, down, across + down)[index % 3] + torch.rand(()))
        return (stripes + 0.3 * torch.randn(12, 12))[None], index % 3


def smoothed_loss(logits: Tensor, classes: Tensor, smoothing: float) -> Tensor:
    return nn.functional.cross_entropy(logits, classes, label_smoothing=smoothing, reduction="sum")
