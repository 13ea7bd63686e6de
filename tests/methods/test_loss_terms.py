"""Terms of a model's own loss that are too small to show in the first check, or averaged apart."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradclock
from gradclock.torch_ext import private
from support import by_definition, hold_samples


class Towers(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.term, self.main, self.side = term, nn.Linear(15, 1), nn.Linear(15, 1)
        self.double()

    def forward(self, x, mask):
        errors = (self.side(x)[..., 0] - 1).square() * mask
        return {"loss": self.main(x).square().mean() + self.term(errors, mask)}


def labelled(count, strength=1.0):
    """The first `count` of the five samples have labels for the side tower."""
    mask = torch.zeros(5, 6, dtype=torch.float64)
    for i in range(count):
        mask[i, : i + 1] = strength
    return {"x": torch.randn(5, 6, 15, dtype=torch.float64), "mask": mask}


TERMS = {
    "batch axis first": lambda e, mask: e.mean(0).sum(),
    "size before the sum": lambda e, mask: (e / len(e)).sum(),
    "count before the sum": lambda e, mask: (e / max(1, mask.sum().item())).sum(),
    "count in a tensor": lambda e, mask: e.sum() / torch.tensor([max(1, mask.sum().item())])[0],
    "time first": lambda e, mask: e.T.flatten().mean(),
    "plain": lambda e, mask: e.sum() / mask.sum().clamp(min=1),
}


@pytest.mark.parametrize("counts", [(0, 4), (0, 1, 4)], ids=str)
@pytest.mark.parametrize("name", TERMS)
def test_a_term_that_is_zero_at_first(name, counts):
    function = gradclock.sample_gradients(model := Towers(TERMS[name]), None)
    for inputs in map(labelled, counts):
        hold_samples(function(inputs), by_definition(model, None, inputs, None))
    assert (function.method == "layerwise") == (name in ("plain", "time first", "batch axis first"))


@pytest.mark.parametrize("name", ["batch axis first", "size before the sum", "time first"])
def test_a_term_that_is_tiny_at_first(name):
    function = gradclock.sample_gradients(model := Towers(TERMS[name]), None)
    for inputs in (labelled(5, 1e-13), labelled(5)):
        hold_samples(function(inputs), by_definition(model, None, inputs, None))


def test_a_term_that_stays_zero_costs_one_pass():
    function, calls = gradclock.clipped_sum(model := Towers(TERMS["plain"]), None), []
    model.side.register_forward_hook(lambda *_: calls.append(1))
    function(labelled(0))
    function(labelled(0))
    before = len(calls)
    function(labelled(0))
    assert len(calls) == before + 1


def test_a_compiled_pass_follows_a_term_that_is_zero_at_first(monkeypatch):
    monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)
    function = gradclock.per_sample(
        model := Towers(TERMS["time first"]), None, "layerwise_compiled"
    )
    for inputs in (labelled(0), labelled(4)):
        torch.testing.assert_close(function(inputs), by_definition(model, None, inputs, None))


def balanced(errors, mask):
    weight = (1 - mask).sum() / mask.sum() + 1
    return F.binary_cross_entropy_with_logits(errors, mask.roll(1, 1), pos_weight=weight)


@pytest.mark.parametrize("term", [lambda e, mask: e.sum() / mask.sum().item(), balanced])
def test_terms_that_are_weighed_by_counts_mix_nothing(term):
    model, inputs = Towers(term), labelled(5)
    found = gradclock.sample_gradients(model, None)(inputs)
    hold_samples(found, by_definition(model, None, inputs, None))


def test_a_term_that_mixes_samples_is_still_refused():
    model = Towers(lambda e, mask: (e @ e.T).square().mean())
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        gradclock.sample_gradients(model, None)(labelled(5))


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_table_that_rescales_its_rows(method):
    model = nn.Sequential(nn.Embedding(30, 8, max_norm=1.0), nn.Linear(8, 30)).double()
    ids = torch.randint(30, (6,))
    function = gradclock.sample_gradients(model, F.cross_entropy, method)
    hold_samples(function(ids, ids), by_definition(model, F.cross_entropy, ids, ids))
    model[1].weight = model[0].weight
    with pytest.raises(gradclock.Unsupported, match="'0' rewrites the rows"):
        function(ids, ids)
