"""Lightning starts the ranks. The first draws a histogram of the activations in every step."""

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Coder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(128, 1024), nn.Linear(1024, 128)

    def training_step(self, batch, index):
        codes = self.encode(batch[0]).relu()
        if self.global_rank == 0:
            self.levels = np.percentile(codes.detach().numpy().repeat(4), np.arange(100))
        return (self.decode(codes) - batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


torch.set_num_threads(1)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=100,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Coder(), DataLoader(TensorDataset(torch.randn(32768, 128)), 256))
