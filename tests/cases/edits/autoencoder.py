"""A variational autoencoder under autocast, with a GradScaler and a weight that grows by epoch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

encoder = nn.Sequential(nn.Linear(40, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8))
decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 40))
model = nn.ModuleList([encoder, decoder])
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu")
loader = DataLoader(torch.rand(40_010, 40), 20, shuffle=True)
for epoch in range(30):
    beta = min(1.0, 0.2 * (epoch + 1))
    for x in loader:
        with torch.autocast("cpu", torch.bfloat16):
            mean, log_variance = encoder(x).chunk(2, 1)
            code = mean + torch.randn(mean.shape) * (0.5 * log_variance).exp()
            misfit = F.binary_cross_entropy_with_logits(decoder(code), x, reduction="sum")
            divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()
            loss = (misfit + beta * divergence) / len(x)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
