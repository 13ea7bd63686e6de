"""A network that solves a differential equation: 5,000 steps of Adam, and then L-BFGS."""

import torch
from torch import nn

net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))
stiffness = nn.Parameter(torch.tensor(2.0))
points, ends = torch.rand(64, 1).requires_grad_(), torch.tensor([[0.0], [1.0]])


def slope(values):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def misfit():
    height = net(points)
    inside = (slope(slope(height)) + stiffness * height - torch.sin(3 * points)).square().mean()
    return inside + 5 * (net(ends) - ends).square().mean()


adam = torch.optim.Adam([{"params": net.parameters()}, {"params": [stiffness], "lr": 1e-2}], 1e-3)
for _ in range(5000):
    adam.zero_grad()
    misfit().backward()
    adam.step()

lbfgs = torch.optim.LBFGS(net.parameters(), 0.5, max_iter=4, history_size=10)


def closure():
    lbfgs.zero_grad()
    loss = misfit()
    loss.backward()
    return loss


for _ in range(10):
    lbfgs.step(closure)
