"""A training script with one slow line, for docs/tutorial.md."""

import torch
from torch import nn


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(16, 128), nn.Linear(128, 4)

    def forward(self, x):
        hidden, state = self.embed(x), torch.zeros(len(x), 128)
        frames = [hidden[:, t] for t in range(hidden.shape[1])]
        for frame in frames:
            state = torch.lerp(state, frame.tanh(), 0.05)
        return self.head(state)


model = Smoother()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10_000):
    inputs, labels = torch.randn(64, 128, 16), torch.randint(4, (64,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
