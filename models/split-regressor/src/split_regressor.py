"""The PyTorch reference of the split regressor."""

import torch
import torch.nn.functional as F
from session import Session
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Temporal(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(1, 16, 5, padding=2)
        self.conv2 = nn.Conv1d(16, 32, 5, padding=2)
        self.conv3 = nn.Conv1d(32, 32, 3, padding=1)

    def forward(self, signals: Tensor) -> Tensor:
        x = F.max_pool1d(F.relu(self.conv1(signals)), 2)
        x = F.max_pool1d(F.relu(self.conv2(x)), 2)
        return F.relu(self.conv3(x)).mean(2)


class Spatial(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(32, 32, 3, padding=1)
        self.norm1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 16, 3, padding=1)
        self.norm2 = nn.BatchNorm2d(16)
        self.out = nn.Conv2d(16, 1, 1)

    def forward(self, features: Tensor) -> Tensor:
        x = F.relu(self.norm1(self.conv1(features)))
        image: Tensor = self.out(F.relu(self.norm2(self.conv2(x))))
        return image


class SplitRegressor(nn.Module):
    def __init__(self, variant: str, chunk: int) -> None:
        super().__init__()
        self.variant, self.chunk = variant, chunk
        self.temporal, self.spatial = Temporal(), Spatial()

    def forward(self, frames: Tensor) -> Tensor:
        batch, width, height, time = frames.shape
        signals = frames.reshape(-1, 1, time)
        if self.variant == "lean":
            parts = torch.split(signals, self.chunk)
            features = torch.cat([checkpoint(self.temporal, p, use_reentrant=False) for p in parts])
        elif self.variant == "forward-loop":
            features = torch.cat([self.temporal(p) for p in torch.split(signals, self.chunk)])
        else:
            features = self.temporal(signals)
        image: Tensor = self.spatial(features.reshape(batch, width, height, -1).permute(0, 3, 1, 2))
        return image


def train(session: Session) -> None:
    batch, width, height, time, chunk = session.sizes("batch", "width", "height", "time", "chunk")

    def build() -> tuple[SplitRegressor, tuple[Tensor, Tensor]]:
        frames = session.normal("frames", batch, width, height, time)
        target = session.normal("target", batch, 1, width, height)
        # As in the Burn model, `lean` takes up to eight chunks at once on a GPU.
        on_gpu = min(max(batch * width * height // 5, chunk), 8 * chunk)
        own = on_gpu if frames.is_cuda and session.variant != "forward-loop" else chunk
        return SplitRegressor(session.variant, own), (frames, target)

    session.train("adam", build, lambda model, data: F.mse_loss(model(data[0]), data[1]))
