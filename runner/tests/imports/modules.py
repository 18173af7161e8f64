"""Small modules that between them use most of what `import` knows. Each states its inputs."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Function(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def transformer():
    """--input 2,tokens=6,16 --input 2,4,16"""
    return nn.Transformer(16, 2, 2, 2, 32, batch_first=True)


class CausalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.register_buffer("past", torch.ones(32, 32).tril())

    def forward(self, x):
        batch, tokens, _ = x.shape
        parts = self.qkv(self.norm(x)).split(16, 2)
        q, k, v = (part.view(batch, tokens, 2, 8).transpose(1, 2) for part in parts)
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(8)
        scores = scores.masked_fill(self.past[:tokens, :tokens] == 0, -math.inf)
        y = F.dropout(scores.softmax(-1), 0.1) @ v
        return x + self.out(y.transpose(1, 2).reshape(x.shape))


def tied_gpt():
    """--input 2,tokens=8:int --loss cross_entropy"""

    def forward(m, tokens):
        return m.head(m.blocks(m.words(tokens) + m.places(torch.arange(tokens.shape[1]))))

    words, head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
    head.weight = words.weight
    blocks = nn.Sequential(*(CausalBlock() for _ in range(3)))
    return Function(forward, words=words, places=nn.Embedding(32, 16), blocks=blocks, head=head)


def recurrent():
    """--input 3,5:int"""

    def forward(m, tokens):
        y, (hidden, cell) = m.lstm(m.words(tokens))
        z, _ = m.gru(y.transpose(0, 1), hidden[-1:])
        return m.head(torch.cat([z.mean(0), cell[0], y.max(1).values], 1))

    lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, dropout=0.2)
    words = nn.Embedding(20, 8, padding_idx=0)
    return Function(forward, words=words, lstm=lstm, gru=nn.GRU(12, 6), head=nn.Linear(24, 3))


def generator():
    """--input 2,3,side=16,side=16"""
    return nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 3, stride=2)),
        nn.InstanceNorm2d(8),
        nn.PReLU(8),
        nn.ConvTranspose2d(8, 16, 4, 2, 1),
        nn.GroupNorm(4, 16),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Dropout2d(0.1),
        nn.PixelShuffle(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        nn.AdaptiveAvgPool2d(5),
        nn.Tanh(),
    )


def variational():
    """--input 4,12"""

    def forward(m, x):
        mean, log_variance = m.encode(F.normalize(x)).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        return F.glu(m.decode(z)) * m.scale.clamp(0.1, 2), mean, log_variance.std(0)

    frozen, scale = nn.Linear(3, 24).requires_grad_(False), nn.Parameter(torch.ones(12))
    return Function(
        forward, encode=nn.Linear(12, 6), decode=frozen, scale=scale, unused=nn.Linear(2, 2)
    )


def in_place():
    """--input 2,6,4 --input 2,6:int"""

    def forward(m, x, mask):
        y = torch.zeros_like(x)
        y[..., 0::2] = m.first(x)[..., :2].sin()
        y[:, 0] += 1
        y = m.norm(m.first(y).transpose(1, 2)).transpose(1, 2).roll(2, 1).flip(2)
        y = torch.where(mask[..., None].bool(), y, -y.detach())
        return (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    return Function(forward, first=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))


def recommender():
    """--input 4,5 --input 4,3:int"""

    def forward(m, x, items):
        a, b = m.dense(x), m.bags(items)
        scores, chosen = m.pair(a, b).topk(2)
        gates = torch.zeros_like(a).scatter(1, chosen, scores.softmax(1))
        return gates * b.cumprod(1) + (a.abs() + 1) ** m.power + a.norm(p=3, dim=1, keepdim=True)

    parts = {"dense": nn.Linear(5, 6), "bags": nn.EmbeddingBag(20, 6), "pair": nn.Bilinear(6, 6, 6)}
    return Function(forward, **parts, power=nn.Parameter(torch.tensor(1.5)))


def quantised():
    """--input 2,3,8"""

    def forward(m, x):
        x = m.first(x)
        turns = torch.polar(torch.ones(3, 4), torch.arange(12.0).reshape(3, 4))
        x = torch.view_as_real(torch.view_as_complex(x.unflatten(2, (4, 2))) * turns).flatten(2)
        distances = torch.cdist(x, m.codes.weight[None])
        y = m.codes(distances.argmin(2)) + x + (x.round() - x).detach() + x.sign() * x.cosh()
        y = torch.nan_to_num(y % 2) + (3 * x).long() + (x > 1).any(1, keepdim=True)
        windows = y.unfold(2, 3, 2), y.unfold(2, 2, 2)
        return *windows, distances.diagonal(1, 1, 2), *torch.var_mean(x, 1)

    return Function(forward, first=nn.Linear(8, 8), codes=nn.Embedding(5, 8))


def graph_net():
    """--input 6,8 --input edges=9:int --input edges=9:int"""

    def forward(m, x, source, target):
        messages, spread = m.before(x)[source], target[:, None].expand(-1, 8)
        sums = torch.zeros_like(x).index_add(0, target, messages, alpha=0.5)
        means = x.scatter_reduce(0, spread, messages, "mean", include_self=False)
        return m.after(sums.scatter_add(0, spread, messages.tanh()) + means)

    return Function(forward, before=nn.Linear(8, 8), after=nn.Linear(8, 3))


def windows():
    """--input 2,4,4,6,5"""

    def forward(m, x):
        cut = x.view(x.shape[0], 2, 2, 2, 2, 3, 2, 5).permute(0, 1, 3, 5, 2, 4, 6, 7)
        mixed = m.mix(cut.reshape(-1, 8, 5)).view(x.shape[0], 2, 2, 3, 2, 2, 2, 5)
        return mixed.permute(0, 7, 3, 6, 2, 5, 1, 4).reshape(x.shape[0], 5, -1)

    return Function(forward, mix=nn.Linear(5, 5))


def diffusion():
    """--input 3,tokens=5,8"""
    signal = torch.linspace(0.99, 0.9, 50).cumprod(0)

    def forward(m, x):
        step, length = torch.randint(0, 50, (x.shape[0],)), x.shape[1]
        kept = signal[step].view(-1, 1, 1)
        angles = torch.arange(length)[:, None] * torch.exp(torch.arange(0, 8, 2) * -0.5)
        y = kept.sqrt() * x + (1 - kept).sqrt() * torch.randn_like(x) + m.time(step)[:, None]
        y = m.mix(y + torch.cat([angles.sin(), angles.cos()], 1))
        return torch.ones(length, length).tril() @ y

    return Function(forward, time=nn.Embedding(50, 8), mix=nn.Linear(8, 8))


def unsupported():
    def forward(m, x):
        return m.spectral(x) + m.sorter(x)

    spectral = Function(lambda _, x: torch.fft.fft(x).real)
    return Function(forward, spectral=spectral, sorter=Function(lambda _, x: x.sort().values))
