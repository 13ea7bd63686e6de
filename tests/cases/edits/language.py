"""A small GPT in a `while` loop, with accumulation, clipping, two groups and a warm-up."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))

    def attend(self, q, k, v):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        scores = scores.masked_fill(torch.ones(16, 16).triu(1).bool(), -math.inf)
        return F.dropout(scores.softmax(-1), 0.1, self.training) @ v

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + F.dropout(self.mlp(self.between(x)), 0.1, self.training)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 32), nn.Embedding(16, 32)
        self.blocks = nn.ModuleList([Block(32), Block(32)])
        self.head = nn.Linear(32, 50, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.places.weight
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss_of_a_batch():
    starts = torch.randint(len(text) - 17, (8,))
    rows = torch.stack([text[start : start + 17] for start in starts])
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


text, model = torch.randint(50, (20_000,)), Model()
matrices = [p for p in model.parameters() if p.dim() >= 2]
vectors = [p for p in model.parameters() if p.dim() < 2]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.95))
step = 0
while step < 50_000:
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(1, (step + 1) / 100)
    if step % 50 == 49:
        model.eval()
        with torch.no_grad():
            print(loss_of_a_batch().item())
        model.train()
    for _ in range(2):
        (loss_of_a_batch() / 2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    step += 1
