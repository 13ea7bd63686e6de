"""Batches that take the samples another way through the model than the checked ones did."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gradclock
from support import Apply, by_definition, hold_samples

PAD = 1


class Own(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.words = loss, nn.Embedding(9, 7)
        self.gru, self.head = nn.GRU(7, 7, batch_first=True), nn.Linear(7, 9)
        self.double()

    def forward(self, ids, **flags):
        return {"loss": self.loss(self, ids, **flags)}


def text(*lengths):
    ids = torch.randint(2, 9, (len(lengths), max(lengths)))
    return {
        "ids": ids.masked_fill(torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None], PAD)
    }


def packed(tensor, ids):
    return pack_padded_sequence(tensor, (ids != PAD).sum(1), True, enforce_sorted=False)


def from_the_last_state(m, ids):
    return F.cross_entropy(m.head(m.gru(packed(m.words(ids), ids))[1][0]), ids[:, 0])


def sorted_by_torch(m, ids):
    order = (ids != PAD).sum(1).argsort(descending=True, stable=True)
    return from_the_last_state(m, ids.gather(0, order[:, None].expand_as(ids)))


def sorted_by_python(m, ids):
    return from_the_last_state(m, ids[sorted(range(len(ids)), key=lambda i: (ids[i] == PAD).sum())])


def on_packed_rows(m, ids):
    rows = packed(F.one_hot(ids, 9)[..., 2:].double(), ids).data
    return F.cross_entropy(m.head(rows), packed(ids, ids).data)


def unpacked(m, ids):
    states, _ = pad_packed_sequence(m.gru(packed(m.words(ids), ids))[0], True)
    return F.cross_entropy(m.head(states.sum(1)), ids[:, 0])


@pytest.mark.parametrize(
    "batches", [[(6, 6, 6, 6), (2, 6, 3, 5)], [(6, 2, 6, 6, 6, 3, 5, 6)]], ids=["later", "unpicked"]
)
@pytest.mark.parametrize("loss", [sorted_by_torch, sorted_by_python, on_packed_rows, unpacked])
def test_padding_that_moves_the_samples(loss, batches):
    function = gradclock.sample_gradients(model := Own(loss), None)
    for inputs in (text(*lengths) for lengths in batches):
        hold_samples(function(inputs), by_definition(model, None, inputs, None))
    assert function.method == "layerwise"


def next_token(m, ids, time_first=True):
    given, wanted = ids[:, :-1], ids[:, 1:]
    given, wanted = (given.T, wanted.T) if time_first else (given, wanted)
    return F.cross_entropy(m.head(m.words(given).tanh()).flatten(0, 1), wanted.flatten())


def test_a_first_batch_too_short_to_show_the_order():
    function = gradclock.sample_gradients(model := Own(next_token), None, "layerwise")
    for inputs in (text(2, 2, 2, 2), text(6, 6, 6, 6), text(2, 2, 2, 2)):
        hold_samples(function(inputs), by_definition(model, None, inputs, None))


def by_the_first_word(m, ids):
    """Each branch's form of loss is its own."""
    each = F.cross_entropy(m.head(m.words(ids)).flatten(0, 1), ids.flatten(), reduction="none")
    return each.mean() if ids[0, 0] == 2 else (each / ids.numel()).sum()


def test_a_form_of_loss_that_first_comes_later():
    function = gradclock.sample_gradients(model := Own(by_the_first_word), None)
    for word in (2, 3):
        (inputs := text(6, 6, 6, 6))["ids"][:, 0] = word
        hold_samples(function(inputs), by_definition(model, None, inputs, None))


def test_a_pass_is_not_repeated_on_an_input_that_it_changed():
    def loss(m, ids):
        return next_token(m, ids) if ids.shape[1] < 5 else by_the_first_word(m, ids.clamp_(min=3))

    model = Own(loss)
    function = gradclock.clipped_sum(model, None)
    function(text(4, 4, 4))
    with pytest.raises(gradclock.Unsupported, match="changed its input in place"):
        function(text(6, 6, 6))


@pytest.mark.parametrize("tasks", [("rows", "columns"), (1, 2)])
def test_a_flag_that_chooses_the_task(tasks):
    model = Own(lambda m, ids, task=None: next_token(m, ids, task == tasks[1]))
    function = gradclock.sample_gradients(model, None, "layerwise")
    for task in tasks * 2:
        inputs = text(6, 6, 6, 6)
        hold_samples(function(inputs | {"task": task}), by_definition(model, None, inputs, None))


def test_one_sample_beside_several_shared_tensors():
    class Diffusion(nn.Linear):
        def forward(self, x, along, against):
            return super().forward(x @ along + x @ against)

    model, x, y, links = Diffusion(6, 2), torch.randn(4, 6), torch.randn(4, 2), torch.rand(6, 6)
    norms = gradclock.per_sample_norm(model, nn.MSELoss())
    expected = norms((x, links, links.T), y)[:1]
    torch.testing.assert_close(norms((x[:1], links, links.T), y[:1]), expected)


def routed_by_masks(x, gate, *experts):
    tokens, (weights, chosen) = x.flatten(0, 1), gate(x).flatten(0, 1).softmax(1).topk(1)
    mixed = torch.zeros_like(tokens)
    for number, expert in enumerate(experts):
        mask = chosen[:, 0] == number
        mixed[mask] += expert(tokens[mask]) * weights[mask]
    return mixed.view_as(x)


def routed_with_an_extra_axis(x, gate, *experts):
    tokens, chosen = (x := x + gate(x).mean(2, True)).flatten(0, 1), gate(x).argmax(2).flatten()
    mixed = torch.zeros_like(tokens)
    for number, expert in enumerate(experts):
        [rows] = torch.where(chosen == number)
        mixed.index_add_(0, rows, expert(tokens[None, rows].reshape(-1, tokens.shape[1])))
    return mixed.view_as(x)


@pytest.mark.parametrize("route", [routed_by_masks, routed_with_an_extra_axis])
def test_an_expert_with_one_token(route):
    model = Apply(route, nn.Linear(4, 9), *(nn.Linear(4, 4) for _ in range(9))).double()
    function = gradclock.sample_gradients(model, nn.MSELoss(), "layerwise")
    for size in (6, 3, 2):
        x, y = torch.randn(2, size, 2, 4).double()
        hold_samples(function(x, y), by_definition(model, nn.MSELoss(), x, y))
