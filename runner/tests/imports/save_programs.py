"""Exports one model in both modes, into the current folder."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
for name, is_training in [("eval.pt2", False), ("train.pt2", True)]:
    torch.export.save(torch.export.export(model.train(is_training), (torch.randn(4, 8),)), name)
