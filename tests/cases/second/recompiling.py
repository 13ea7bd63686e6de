"""A compiled function that is given a new constant on every call."""

import torch
from torch import nn


@torch.compile(backend="eager", dynamic=False)
def scale(x, step):
    return x * (1 + 0 * step)


class Counting(nn.Linear):
    step = 0

    def forward(self, x):
        self.step += 1
        return scale(super().forward(x), self.step)
