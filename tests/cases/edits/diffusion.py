"""A denoiser whose last layer starts at zero, with an average of its weights."""

import copy

import torch
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(1, 8)
        self.enter = nn.Conv2d(2, 8, 3, padding=1)
        self.middle = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1))
        self.leave = nn.Conv2d(8, 2, 1)
        nn.init.zeros_(self.leave.weight)

    def forward(self, x, t):
        h = self.enter(x) + self.time(t[:, None])[:, :, None, None]
        h = h + self.middle(h)
        return self.leave(h)


@torch.no_grad()
def follow(average, model, decay):
    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
        slow.mul_(decay).add_(fast, alpha=1 - decay)


model = Denoiser()
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20_000)
images = torch.randn(512, 2, 8, 8)
for step in range(20_000):
    clean = images[torch.randint(512, (16,))]
    t, noise = torch.rand(16), torch.randn_like(clean)
    mix = t[:, None, None, None]
    loss = (model((1 - mix).sqrt() * clean + mix.sqrt() * noise, t) - noise).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    follow(average, model, 0.99)
    if step % 20 == 0:
        print(loss.item())
