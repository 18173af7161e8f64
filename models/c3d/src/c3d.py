"""The PyTorch reference of C3D."""

import torch.nn.functional as F
from session import Session, recomputed
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

CLASSES = 10
Pool = tuple[int, int, int] | None


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, pool: Pool, variant: str) -> None:
        super().__init__()
        self.pool, self.variant = pool, variant
        self.conv = nn.Conv3d(inputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm3d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.variant == "im2col":
            return self.activate(checkpoint(self.unfolded, x, use_reentrant=False))
        if self.variant == "lean" and self.pool:
            pooled: Tensor = recomputed(self, self.activate, self.conv(x))
            return pooled
        return self.activate(self.conv(x))

    def activate(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return F.relu(F.max_pool3d(x, self.pool) if self.pool else x)

    def unfolded(self, x: Tensor) -> Tensor:
        windows = F.pad(x, [1] * 6).unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1)
        matrix = windows.permute(0, 2, 3, 4, 1, 5, 6, 7).flatten(4)
        return F.linear(matrix, self.conv.weight.flatten(1), self.conv.bias).permute(0, 4, 1, 2, 3)


class C3d(nn.Module):
    def __init__(self, batch: int, frames: int, side: int, width: int, variant: str) -> None:
        super().__init__()
        halve, rest = (2, 2, 2), (frames // 8, side // 16, side // 16)
        blocks: list[tuple[int, int, Pool]] = [
            (3, 64, (1, 2, 2)),
            (64, 128, halve),
            (128, 256, None),
            (256, 256, halve),
            (256, 256, None),
            (256, 256, halve),
            (256, width, None),
            (width, 512, rest),
        ]
        self.blocks = nn.Sequential(*(Block(*block, variant) for block in blocks))
        self.hidden = nn.Linear(512, 128)
        self.norm = nn.BatchNorm1d(128).train(batch > 1)
        self.out = nn.Linear(128, CLASSES)

    def forward(self, clips: Tensor) -> Tensor:
        logits: Tensor = self.out(F.relu(self.norm(self.hidden(self.blocks(clips).flatten(1)))))
        return logits


def train(session: Session) -> None:
    batch, frames, side, width = session.sizes("batch", "frames", "side", "width")

    def build() -> tuple[C3d, tuple[Tensor, Tensor]]:
        model = C3d(batch, frames, side, width, session.variant)
        clips = session.normal("clips", batch, 3, frames, side, side)
        data = session.fast_layout(clips), session.labels("classes", CLASSES, batch)
        return model, data

    session.train("momentum", build, lambda model, data: F.cross_entropy(model(data[0]), data[1]))
