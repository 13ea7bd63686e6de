"""An LSTM that carries its state from batch to batch, and lowers its rate on a plateau."""

import torch
import torch.nn.functional as F
from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 16)
        self.cells = nn.LSTM(16, 16, 2, dropout=0.2)
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(16, 30)

    def forward(self, ids, state):
        outputs, state = self.cells(self.table(ids), state)
        return self.head(self.drop(outputs)[-1]), state


def batches(text):
    for start in range(0, len(text) - 7, 6):
        yield text[start : start + 6], text[start + 6]


text, model = torch.randint(30, (15_000, 8)), Reader()
optimizer = torch.optim.RMSprop(model.parameters(), 2e-3)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=5)
for _ in range(40):
    model.train()
    state = None
    for ids, following in batches(text):
        logits, state = model(ids, state)
        state = tuple(part.detach() for part in state)
        optimizer.zero_grad()
        F.cross_entropy(logits, following).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        scheduler.step(F.cross_entropy(model(text[:6], None)[0], text[6]))
