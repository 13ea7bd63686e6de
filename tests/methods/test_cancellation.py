"""Norms of gradients whose terms nearly cancel, which a Gram matrix in float32 loses."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradclock
from gradclock.methods.layerwise.shares import Grams, Outer
from support import Apply, by_definition, norms_of


def ranking_loss(scores, signs):
    return -F.logsigmoid((scores[:, 0] - scores[:, 1]).sum(1) * signs).mean()


SCORERS = {
    "linear": lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)),
    "convolution": lambda: Apply(lambda x, conv: conv(x.mT).mT.tanh(), nn.Conv1d(64, 64, 1)),
}


@pytest.mark.parametrize("scorer", SCORERS)
def test_pairs_that_are_nearly_equal_on_a_later_call(scorer):
    model = SCORERS[scorer]()
    norms = gradclock.per_sample_norm(model, ranking_loss, "ghost")
    clipped = gradclock.clipped_sum(model, ranking_loss, 1e-6)
    for gap in (1, 1e-4):
        pairs, signs = torch.randn(6, 1, 64) + gap * torch.randn(6, 2, 64), torch.ones(6)
        exact = by_definition(copy.deepcopy(model).double(), ranking_loss, pairs.double(), signs)
        for found in (norms(pairs, signs), clipped(pairs, signs).norms):
            torch.testing.assert_close(found.double(), norms_of(exact), rtol=5e-3, atol=0)


def test_a_recording_keeps_the_digits_without_looking():
    right = torch.randn(3, 1, 32) + 1e-4 * torch.randn(3, 2, 32)
    left = torch.randn(3, 1, 32) * torch.tensor([[1.0], [-1.0]])
    exact = (left.double().mT @ right.double()).square().sum((1, 2)).float()
    torch.testing.assert_close(Outer(left, right).squares(Grams(False)), exact, rtol=1e-4, atol=0)
