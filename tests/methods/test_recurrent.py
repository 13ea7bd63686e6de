"""Recurrent layers, whose kernels on a GPU lack derivatives that the CPU's have."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

import gradclock
from gradclock.methods.kernels import PlainKernels
from gradclock.torch_ext import batch, private
from support import Apply, by_definition, finite_product

MSE = nn.MSELoss()
LAYERS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
FUSED = {torch.lstm, torch.gru, torch.lstm_cell, torch.gru_cell}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def no_backward(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class AsOnCuda(TorchFunctionMode):
    """cuDNN has no backward in eval mode, and the fused cells have no forward mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in FUSED and any(
            private.is_transformed(t) or forward_ad.unpack_dual(t).tangent is not None
            for t in batch.tensors(args)
        ):
            raise NotImplementedError("Trying to use forward AD with _thnn_fused_lstm_cell")
        result = func(*args, **(kwargs or {}))
        if func in LAYERS and torch.backends.cudnn.enabled and result[0].requires_grad:
            is_training = args[6 if isinstance(args[3], bool) else 7]
            if not is_training:
                result[0].register_hook(no_backward)
        return result


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    with AsOnCuda() if request.param == "cpu" else nullcontext():
        yield request.param


def first_output(layer):
    return Apply(lambda x, layer: batch.tensors(layer(x))[0], layer).double()


def packed(x, layer):
    lengths = [x.shape[1]] * len(x)
    found = layer(pack_padded_sequence(x, lengths, batch_first=True))[0].data
    return found.view(x.shape[1], len(x), -1).transpose(0, 1)


def moved(device, *trees):
    return batch.map_tensors(lambda t: t.to(device), trees)


def hold_product(model, x, y, device, method):
    vector = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    with torch.backends.cudnn.flags(enabled=False):
        expected = finite_product(model, MSE, x, y, vector)
    product = gradclock.hvp(copy.deepcopy(model).to(device), MSE, method)
    found = product(*moved(device, x, y, vector))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, check_device=False)


def hold_jacobian(model, x, device, method):
    with torch.backends.cudnn.flags(enabled=False):
        rows = [torch.autograd.functional.jacobian(model, one[None]) for one in x]
    found = gradclock.jacobian(copy.deepcopy(model).to(device), method)(x.to(device))
    torch.testing.assert_close(found.flatten().cpu(), torch.stack(rows).flatten())


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "packed"])
def test_a_layer_in_eval_mode_has_each_derivative_and_no_dropout(kind, device):
    layer = getattr(nn, kind, nn.GRU)(2, 2, 2, batch_first=True, dropout=0.5)
    model = (Apply(packed, layer).double() if kind == "packed" else first_output(layer)).eval()
    x, y = torch.randn(2, 3, 2, 2).double()
    with torch.backends.cudnn.flags(enabled=False):
        expected = by_definition(model, MSE, x, y)
    for method in ("loop", "auto"):
        function = gradclock.per_sample(copy.deepcopy(model).to(device), MSE, method)
        torch.testing.assert_close(function(*moved(device, x, y)), expected, check_device=False)
    hold_product(model, x, y, device, "auto")
    hold_jacobian(model, x, device, "auto")


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_forward_mode_runs_where_the_cell_is_fused(kind, device):
    is_cell = kind.endswith("Cell")
    model = first_output(getattr(nn, kind)(2, 2, **{} if is_cell else {"batch_first": True}))
    x, y = torch.randn(2, 3, *[2] * (2 - is_cell)).double()
    hold_product(model, x, y, device, "forward_over_reverse")
    hold_product(model, x, y, device, "reverse_over_forward")
    hold_jacobian(model, x, device, "jacfwd")


@pytest.mark.parametrize("lengths", [None, [2, 4, 1]])
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False, "batch_first": True}, {"bidirectional": True, "dropout": 0.5}],
)
@pytest.mark.parametrize(("kind", "more"), [("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 2})])
def test_a_layer_that_is_written_out_gives_torchs_outputs_and_states(kind, more, options, lengths):
    layer, x = getattr(nn, kind)(3, 5, 2, **options, **more).double(), torch.randn(4, 3, 3).double()
    x = x.transpose(0, 1) if layer.batch_first else x
    x = pack_padded_sequence(x, lengths, layer.batch_first, False) if lengths else x
    states = batch.map_tensors(torch.randn_like, layer(x)[1])
    torch.manual_seed(1)
    expected = layer(x, states)
    torch.manual_seed(1)
    with forward_ad.dual_level(), AsOnCuda(), PlainKernels():
        found = layer(x, batch.map_tensors(lambda t: forward_ad.make_dual(t, t), states))
    torch.testing.assert_close(found, expected)
