"""The PyTorch reference of the giant filter."""

import torch
import torch.nn.functional as F
from session import Session
from torch import Tensor, nn

STRIDE = 10


class GiantFilter(nn.Module):
    def __init__(self, channels: int, kernel: int, as_product: bool) -> None:
        super().__init__()
        self.as_product = as_product
        self.conv = nn.Conv1d(channels, 1, kernel, stride=STRIDE)

    def forward(self, signal: Tensor) -> Tensor:
        if not self.as_product:
            logits: Tensor = self.conv(signal)
            return logits
        windows = signal[0].unfold(1, self.conv.kernel_size[0], STRIDE).transpose(0, 1).flatten(1)
        return F.linear(windows, self.conv.weight.flatten(1), self.conv.bias)


def train(session: Session) -> None:
    channels, length, kernel = session.sizes("channels", "length", "kernel")
    # oneDNN pads the channels to its vector width: at full size it asks for a 16 GB buffer.
    torch.backends.mkldnn.set_flags(False, _fp32_precision=None)

    def build() -> tuple[GiantFilter, Tensor]:
        model = GiantFilter(channels, kernel, as_product=session.variant != "stock")
        return model, session.normal("signal", 1, channels, length)

    def loss(model: GiantFilter, signal: Tensor) -> Tensor:
        logits = model(signal)
        return F.binary_cross_entropy_with_logits(logits, torch.ones_like(logits))

    session.train("adam", build, loss)
