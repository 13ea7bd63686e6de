"""Sums whose terms nearly cancel or underflow, where a shortcut in float32 would lose digits."""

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


def test_group_norm_on_images_with_a_large_offset():
    layers = nn.Conv2d(1, 8, 3), nn.GroupNorm(8, 8), nn.SiLU(), nn.Conv2d(8, 2, 3), nn.Flatten()
    model, y = nn.Sequential(*layers), torch.randint(4, (4,))
    function = gradclock.per_sample(model, F.cross_entropy, "layerwise")
    for offset in (0, 300):
        x = offset + torch.randn(4, 1, 32, 32)
        exact = by_definition(copy.deepcopy(model).double(), F.cross_entropy, x.double(), y)
        found, plain = (
            norms_of({name: each[name] - exact[name] for name in exact}).max()
            for each in (function(x, y), by_definition(model, F.cross_entropy, x, y))
        )
        assert found < 5 * plain


def test_positions_whose_squares_underflow_stay_in_the_sum():
    left, right = 1e-24 * torch.randn(3, 4, 32), torch.randn(3, 4, 32)
    (product := Outer(left, right)).squares()
    exact = (left.mT @ right).sum(0)
    torch.testing.assert_close(product.weighted(torch.ones(3)) * 1e24, exact * 1e24)
