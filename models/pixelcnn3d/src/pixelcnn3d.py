"""The PyTorch reference of the masked PixelCNN."""

import torch.nn.functional as F
from session import Session
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

CLASSES = 3
Stacks = tuple[Tensor, Tensor, Tensor]


class Stage(nn.Module):
    def __init__(self, inputs: int, channels: int, own_padding: int) -> None:
        super().__init__()
        self.depth = nn.Conv3d(inputs, channels, (2, 3, 3), 1, (own_padding, 1, 1), bias=False)
        self.vertical = nn.Conv3d(inputs, channels, (1, 2, 3), 1, (0, own_padding, 1), bias=False)
        self.horizontal = nn.Conv3d(inputs, channels, (1, 1, 2), 1, (0, 0, own_padding), bias=False)
        self.depth_to_vertical = nn.Conv3d(channels, channels, 1, bias=False)
        self.depth_to_horizontal = nn.Conv3d(channels, channels, 1, bias=False)
        self.vertical_to_horizontal = nn.Conv3d(channels, channels, 1, bias=False)
        self.out = nn.Conv3d(channels, channels, 1, bias=False)

    def stem(self, x: Tensor) -> Stacks:
        weight = self.horizontal.weight
        return self.mix(
            self.depth(F.pad(x, (0, 0, 0, 0, 2, -1))),
            self.vertical(F.pad(x, (0, 0, 2, -1))),
            F.conv3d(F.pad(x, (1, 0)), weight * weight.new_tensor([1, 0])),
        )

    def forward(self, depth: Tensor, vertical: Tensor, residual: Tensor) -> Stacks:
        depth, vertical, horizontal = self.mix(
            self.depth(depth)[:, :, :-1],
            self.vertical(vertical)[:, :, :, :-1],
            self.horizontal(residual)[..., :-1],
        )
        return depth, vertical, horizontal + residual

    def mix(self, depth: Tensor, vertical: Tensor, horizontal: Tensor) -> Stacks:
        vertical = vertical + self.depth_to_vertical(depth)
        horizontal = horizontal + self.depth_to_horizontal(depth)
        horizontal = horizontal + self.vertical_to_horizontal(vertical)
        return F.relu(depth), F.relu(vertical), self.out(F.relu(horizontal))


class PixelCnn(nn.Module):
    def __init__(self, channels: int, blocks: int, dropout: float, recomputes: bool) -> None:
        super().__init__()
        self.recomputes = recomputes
        self.stem = Stage(1, channels, 0)
        self.blocks = nn.ModuleList(Stage(channels, channels, 1) for _ in range(blocks))
        self.hidden = nn.Conv3d(channels, channels, 1)
        self.norm = nn.BatchNorm3d(channels)
        self.dropout = nn.Dropout(dropout)
        self.logits = nn.Conv3d(channels, CLASSES, 1, bias=False)

    def forward(self, volume: Tensor) -> Tensor:
        stacks = [volume]
        for stage in (self.stem.stem, *self.blocks):
            if self.recomputes:
                stacks = checkpoint(stage, *stacks, use_reentrant=False)
            else:
                stacks = list(stage(*stacks))
        logits: Tensor = self.logits(self.dropout(F.relu(self.norm(self.hidden(stacks[2])))))
        return logits


def train(session: Session) -> None:
    batch, side, channels, blocks = session.sizes("batch", "side", "channels", "blocks")

    def build() -> tuple[PixelCnn, tuple[Tensor, Tensor]]:
        classes = session.labels("classes", CLASSES, batch, 1, side, side, side)
        model = PixelCnn(channels, blocks, session.dropout(0.5), session.is_lean)
        return model, (classes.to(session.dtype), classes[:, 0])

    session.train("adam", build, lambda model, data: F.cross_entropy(model(data[0]), data[1]))
