"""A U-Net finds a disc in a noisy image, and each of three ranks computes a third of the image's width.

launch --config-dir conf model=unet parallel.sep=3
"""

import torch
from torch import Tensor, nn


def block(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1),
        nn.GroupNorm(2, after),
        nn.ReLU(inplace=True),
        nn.Conv2d(after, after, 3, padding=1),
        nn.GroupNorm(2, after),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        widths = [channels * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(block, [1, *widths[:-1]], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(channels, 2, 1)

    def forward(self, images: Tensor) -> Tensor:
        hidden, skips = self.down[0](images), []
        for down in self.down[1:]:
            skips.append(hidden)
            hidden = down(nn.functional.max_pool2d(hidden, 2))
        for grow, up in zip(self.grow, self.up, strict=True):
            skip, hidden = skips.pop(), grow(hidden)
            # Pooling drops the last row or column of an odd size.
            hidden = nn.functional.pad(hidden, (0, skip.shape[3] - hidden.shape[3], 0, skip.shape[2] - hidden.shape[2]))
            hidden = up(torch.cat([skip, hidden], dim=1))
        return self.head(hidden)


class Discs:
    """An image, and for each pixel whether it is in the disc."""

    def __init__(self, height: int, width: int) -> None:
        self.size = torch.tensor([height, width])

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        chance = torch.Generator().manual_seed(index)
        pixels = torch.stack(torch.meshgrid(*map(torch.arange, self.size), indexing="ij"), dim=-1)
        inside = (pixels - torch.rand(2, generator=chance) * self.size).norm(dim=-1) < self.size.min() / 2
        return (inside + 0.5 * torch.randn(inside.shape, generator=chance))[None], inside.long()
