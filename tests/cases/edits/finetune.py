"""A low-rank adapter on a frozen backbone, which joins the optimizer after the first epoch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(20, 32), nn.BatchNorm1d(32), nn.GELU())
        self.down, self.up = nn.Linear(20, 2, bias=False), nn.Linear(2, 32, bias=False)
        self.head = nn.Linear(32, 5)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.head(self.backbone(x) + 2 * self.up(self.down(x)))


class Trainer:
    def __init__(self):
        self.model = Adapted()
        self.model.backbone.requires_grad_(False)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 1e-3)
        self.average = AveragedModel(self.model)

    def epoch(self, loader):
        self.model.train()
        self.model.backbone.eval()
        for x, y in loader:
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(x), y, label_smoothing=0.1).backward()
            self.optimizer.step()
        self.average.update_parameters(self.model)

    def thaw(self):
        self.model.backbone.requires_grad_(True)
        self.optimizer.add_param_group({"params": self.model.backbone.parameters(), "lr": 1e-4})


data = TensorDataset(torch.randn(32_000, 20), torch.randint(5, (32_000,)))
trainer = Trainer()
for epoch in range(10):
    if epoch == 1:
        trainer.thaw()
    trainer.epoch(DataLoader(data, 8, shuffle=True))
