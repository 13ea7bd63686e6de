"""Models whose weights' gradients are little of the work, so that overhead shows most."""

import runpy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from gradclock import Workload


class _Recommender(nn.Module):
    """A bag of a user's interests, and a recurrent layer over the items that they saw."""

    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.interests, self.items = nn.EmbeddingBag(2000, 32), nn.Embedding(5000, 32)
        self.history = kind(32, 64, batch_first=True)
        self.head = nn.Sequential(nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, interests: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        seen = self.history(self.items(items))[0][:, -1]
        return self.head(torch.cat([self.interests(interests), seen], 1))


def _recommender(kind: type[nn.RNNBase], batch_size: int) -> Workload:
    inputs = torch.randint(2000, (batch_size, 12)), torch.randint(5000, (batch_size, 20))
    targets = torch.randint(10, (batch_size,))
    return Workload(_Recommender(kind), inputs, targets, nn.CrossEntropyLoss())


def bag_and_gru(batch_size: int = 64) -> Workload:
    return _recommender(nn.GRU, batch_size)


def bag_and_lstm(batch_size: int = 64) -> Workload:
    return _recommender(nn.LSTM, batch_size)


def _next_word(output: Any, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def lora_with_a_loss_fn(batch_size: int = 16) -> Workload:
    """The loss is outside the model, so a peer needs no help from us to get each sample's."""
    cases = runpy.run_path(str(Path(__file__).parents[1] / "tests/cases/real.py"))
    model, inputs, *_ = cases["llama_lora"](batch_size)
    labels = inputs.pop("labels")
    return Workload(model, inputs, labels, _next_word)
