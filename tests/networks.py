"""Users' modules, for the tests to share."""

import torch
from torch import nn


class Skip(nn.Module):
    """LayerNorm, a skip connection, a random constant and a frozen layer."""

    def __init__(self, shape, outputs, width=6):
        super().__init__()
        self.register_buffer("shift", torch.randn(shape))
        self.first, self.norm = nn.Linear(shape[0], width), nn.LayerNorm(width)
        self.second, self.last = nn.Linear(width, width), nn.Linear(width, outputs)
        self.second.bias.requires_grad_(False)
        self.gain = 1 + torch.rand(())  # no state_dict would hold this

    def forward(self, x):
        hidden = torch.tanh(self.first(x + self.shift))
        return self.gain * self.last(hidden + torch.tanh(self.second(self.norm(hidden))))


class Branching(Skip):
    """It branches on its data, which vmap cannot follow."""

    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else None


class Plain(nn.Sequential):
    """Our MLP of one hidden layer."""

    def __init__(self, shape, outputs, sizes=(5,)):
        widths, layers = (shape[0], *sizes), []
        for inputs, width in zip(widths, sizes, strict=False):
            layers += [nn.Linear(inputs, width), nn.Tanh()]
        super().__init__(*layers, nn.Linear(widths[-1], outputs))
