"""One factory's gradient against another's."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn

from gradclock.checks.agreement import Agreement
from gradclock.errors import Wrong
from gradclock.runner.gradients import compare, variants
from support import entry


class Net(nn.Module):
    def __init__(self, caches, rate):
        super().__init__()
        self.encoder, self.head = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 2)
        self.dropout, self.caches, self.kept = nn.Dropout(rate), caches, {}
        self.register_buffer("mask", torch.ones(6))

    def cached(self, name, value):
        return self.kept.setdefault(name, value) if name == self.caches else value

    def forward(self, x):
        frozen = self.cached("frozen weights", self.encoder.weight.tanh())
        signs = self.cached("signs", self.head.weight.detach().sign().sum(0) + 3)
        features = self.cached("features", x @ frozen) * self.mask * signs
        return self.head(self.dropout(features)) * self.cached(
            "norm", self.head.weight.detach().norm()
        )


def factory(caches="", rate=0.0, change=lambda model: None, reseeds=False, shift=0):
    def build(batch_size):
        x, y = torch.randn(batch_size, 6) + shift, torch.randn(batch_size, 2)
        torch.randn(int(reseeds))
        change(model := Net(caches, rate))
        return model, x, y, nn.MSELoss()

    return build


def match(first, second):
    for float64 in (False, True):
        compare.export(entry(first), Path(), float64)
    return compare.match(entry(second), Path(), True)


@pytest.mark.parametrize(
    ("caches", "change"), [("features", "inputs"), ("norm", "weights"), ("signs", "weights")]
)
def test_a_stale_cache_is_wrong(caches, change):
    with pytest.raises(Wrong, match=f"matches at first, but on changed {change}"):
        match(factory(), factory(caches))


@pytest.mark.parametrize(
    "other", [{"caches": "frozen weights"}, {"change": lambda model: model.head.reset_parameters()}]
)
def test_the_same_draws_from_one_seed_need_no_caveat(other):
    assert match(factory(rate=0.5), factory(rate=0.5, **other)) == Agreement(0, 1e-4)


def test_mode_and_randomness_are_named():
    assert match(factory(rate=0.5), factory(rate=0.5, change=nn.Module.eval)).differences == [
        "The first is in train mode, and the second in eval.",
        "Their randomness differs, and was left out: dropout at 0.5 against none.",
    ]
    [difference] = match(factory(rate=0.5), factory(rate=0.9)).differences
    assert difference.endswith("dropout at 0.5 against dropout at 0.9.")


def test_the_same_rate_in_another_place_is_not_called_the_same():
    def move(model):
        model.dropout = nn.Identity()
        model.head.register_forward_hook(lambda _, __, output: nn.functional.dropout(output))

    [gap] = match(factory(rate=0.5), factory(change=move)).gaps
    assert "one seed gives them different gradients" in gap


def test_another_buffer_is_wrong_or_where_all_values_differ_named():
    def spoil(model):
        model.mask[0] = 0

    with pytest.raises(Wrong, match="Its mask holds other values"):
        match(factory(), factory(change=spoil))
    [gap] = match(factory(), factory(change=spoil, reseeds=True)).gaps
    assert "mask differed" in gap


def test_a_frozen_parameter_is_a_constant_too():
    with pytest.raises(Wrong, match="Its encoder.weight holds other values"):
        match(factory(), factory(change=lambda model: model.encoder.weight.mul_(2)))


@pytest.mark.parametrize(
    "coin", [lambda: random.random(), lambda: torch.rand(()), lambda: torch.randint(23, ()) / 23]
)
def test_a_coin_that_is_flipped_once_a_call_is_tried_from_many_seeds(coin):
    def skipping(rate):
        def hook(module, given, output):
            return given[0] if coin() < rate else output + 1

        return factory(change=lambda model: model.dropout.register_forward_hook(hook))

    assert match(skipping(0.4), skipping(0.4)).gaps == []
    assert "one seed gives them different" in match(skipping(0.1), skipping(0.25)).gaps[0]
    [standing] = variants.outcomes(entry(skipping(0)), [entry(skipping(0.4))])
    assert standing.outcome == "not compared"


def test_an_input_that_could_not_be_changed_is_named():
    def build(batch_size):
        return (
            nn.Bilinear(3, 2, 1),
            (torch.randn(8, 3), torch.ones(8, 2)),
            None,
            lambda y, _: y.sum(),
        )

    assert match(build, build).notes == [
        "The batch's tensor of shape (8, 2) kept its values throughout."
    ]


def test_a_model_may_write_to_its_input():
    def leaky(inplace):
        def hook(module, given):
            return nn.functional.leaky_relu(given[0], 0.1, inplace)

        return factory(change=lambda model: model.register_forward_pre_hook(hook))

    assert match(leaky(False), leaky(True)) == Agreement(0, 1e-4)


def test_a_batch_in_another_form_cannot_be_changed_alike():
    def transposed(batch_size):
        model, x, y, loss_fn = factory()(batch_size)
        model.register_forward_pre_hook(lambda _, given: given[0].T)
        return model, x.T, y, loss_fn

    assert match(factory(), transposed).gaps == ["They could not be compared on changed inputs."]


def test_each_outcome_of_a_variant():
    def widen(model):
        model.extra = nn.Linear(1, 1)

    others = [
        factory("frozen weights"),
        factory("features"),
        factory(rate=0.1),
        factory(change=widen),
        factory(shift=1),
        factory(change=lambda _: 1 / 0),
    ]
    found = variants.outcomes(entry(factory()), list(map(entry, others)))
    assert [each.outcome for each in found] == ["same", *["differs"] * 2, *["not compared"] * 3]


def test_a_loose_match_says_that_float64_settled_it():
    def rounds(model):
        model.register_forward_hook(lambda m, _, out: out * (1 + 1e4 * torch.finfo(out.dtype).eps))

    assert "A loose match, settled in float64." in match(factory(), factory(change=rounds)).notes
