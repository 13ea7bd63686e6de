"""A slow gradient for `gradclock explain`, and its fix for `gradclock compare`."""

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 128)

    def frames(self, x):
        return [x[:, t] for t in range(x.shape[1])]

    def forward(self, x):
        state = x.new_zeros(len(x), 128)
        for frame in self.frames(self.embed(x)):
            state = torch.lerp(state, frame.tanh(), 0.01)
        return state


class Unbound(Recurrent):
    def frames(self, x):
        return x.unbind(1)


def build(batch_size=32, kind=Recurrent):
    return kind(), torch.randn(batch_size, 256, 8), torch.randn(batch_size, 128), nn.MSELoss()


def fixed(batch_size=32):
    return build(batch_size, Unbound)
