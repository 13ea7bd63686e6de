"""A GAN with two updates in each of 4,000 steps of an epoch, which counts its steps itself."""

import copy

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader


def train(loader):
    maker = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
    judge = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    making = torch.optim.Adam(maker.parameters(), 1e-3)
    judging = torch.optim.Adam(judge.parameters(), 1e-3)
    step = 0
    for epoch in range(60):
        if epoch == 1:
            kept = copy.deepcopy(maker.state_dict())
        for real in loader:
            making.param_groups[0]["lr"] = 1e-3 / (1 + step // 1500)
            fake = maker(torch.randn(len(real), 3) * (torch.rand(len(real), 1) < 0.9))
            judging.zero_grad()
            (softplus(judge(fake.detach())) + softplus(-judge(real))).mean().backward()
            judging.step()
            making.zero_grad()
            softplus(-judge(fake)).mean().backward()
            making.step()
            step += 1
        if epoch == 40:
            judging.param_groups[0]["lr"] /= 10
    maker.load_state_dict(kept)


train(DataLoader(torch.randn(32_000, 4), 8, shuffle=True))
