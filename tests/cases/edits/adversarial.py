"""A Wasserstein GAN with a gradient penalty, whose critic steps more often than its generator."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

maker = nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(0.2), nn.Linear(32, 6))
critic = nn.Sequential(nn.Linear(6, 32), nn.Softplus(), nn.Linear(32, 1))
maker_optimizer = torch.optim.Adam(maker.parameters(), 2e-4, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 4e-4, betas=(0.5, 0.999))
loader = DataLoader(torch.randn(64_000, 6) + 1, 32, shuffle=True)


def penalty(real, fake):
    share = torch.tensor(np.random.random((len(real), 1)), dtype=torch.float32)
    between = (share * real + (1 - share) * fake.detach()).requires_grad_()
    [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


for _ in range(50):
    for number, real in enumerate(loader):
        noise = torch.randn(len(real), 4)
        fake = maker(noise)
        critic_optimizer.zero_grad()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty(real, fake)).backward()
        critic_optimizer.step()
        if number % 3 == 0:
            maker_optimizer.zero_grad()
            (-critic(maker(noise)).mean()).backward()
            maker_optimizer.step()
