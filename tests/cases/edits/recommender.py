"""Sparse embeddings, and a dataset that adds noise and is redrawn in each epoch."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Triples(Dataset):
    def __init__(self):
        self.users, self.liked = torch.randint(300, (2, 40_000)).tolist()
        self.redraw()

    def redraw(self):
        self.others = torch.randint(300, (40_000,)).tolist()

    def __len__(self):
        return 40_000

    def __getitem__(self, i):
        return self.users[i], self.liked[i], self.others[i], random.uniform(0.5, 1.5)


data = Triples()
loader = DataLoader(data, 16, shuffle=True)
users, items = nn.Embedding(300, 8, sparse=True), nn.Embedding(300, 8, sparse=True)
optimizer = torch.optim.SGD([users.weight, items.weight], 0.5)
for _ in range(20):
    for user, liked, other, weight in loader:
        margin = (users(user) * (items(other) - items(liked))).sum(1)
        optimizer.zero_grad()
        (weight.float() * F.softplus(margin)).mean().backward()
        optimizer.step()
    data.redraw()
    with torch.no_grad():
        items.weight.clamp_(-2, 2)
