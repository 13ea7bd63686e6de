"""The CUDA path against imitations of CUDA, and where only a GPU will do, on one."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradclock
from gradclock import devices, quantities
from gradclock.commands.handlers import failure_of
from gradclock.devices import cuda
from gradclock.methods.problem import Problem
from gradclock.methods.reverse import Autograd
from gradclock.runner.factories import inspection
from gradclock.runner.jobs import provenance
from gradclock.sweeps.config.plan import Planner
from gradclock.torch_ext import private
from gradclock.torch_ext.randomness import ConstantDraws
from support import Apply, attempt, entry


@pytest.fixture
def card(monkeypatch):
    found = SimpleNamespace(name="Card", total_memory=1, uuid="u")
    fakes = {"device_count": 1, "get_device_capability": (8, 6), "get_device_properties": found}
    for name, value in (fakes | {"get_arch_list": ["sm_75", "sm_80", "sm_90a"]}).items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    monkeypatch.setattr(torch.backends.cudnn, "version", Mock(return_value=9))
    monkeypatch.setattr(cuda.subprocess, "check_output", lambda words, **_: "580.1\n580.1\n")


def test_a_gpu_is_described_with_its_driver(card):
    found = inspection.inventory()
    assert (list(found.devices), found.machine["versions"]["driver"]) == (["cpu", "cuda"], "580.1")


@pytest.mark.parametrize("fault", ["old driver", "capability 6.1", "capability 12.0", "cuDNN"])
def test_a_gpu_that_cannot_be_used_is_absent_with_the_reason(card, fault):
    torch.cuda.get_device_capability.side_effect = {
        "old driver": RuntimeError(fault),
        "capability 6.1": [(6, 1)],
        "capability 12.0": [(12, 0)],
    }.get(fault)
    torch.backends.cudnn.version.side_effect = RuntimeError("cuDNN")
    planner = Planner(None)
    planner.inventory = inspection.inventory()
    assert (planner.inventory.absence("cpu"), planner.inventory.machine["gpus"]) == ("", [])
    assert fault in planner.inventory.absence("cuda:0")


def test_variables_that_change_a_gpus_speed_are_recorded_without_their_paths(monkeypatch):
    names = (
        "CUDA_LAUNCH_BLOCKING CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE TORCHINDUCTOR_CACHE_DIR"
    )
    for name in names.split():
        monkeypatch.setenv(name, "/home/someone/1")
    assert (
        provenance._variables(SimpleNamespace(cases=[])).items()
        >= dict.fromkeys(names.split(), "1").items()
    )


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_each_accelerator_is_waited_for(kind, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "synchronize", waited := Mock())
    devices.named(kind).wait()
    waited.assert_called_once_with(torch.device(kind, 0))


def test_exclusive_mode_is_named():
    error = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    failure = failure_of(error, entry("small_mlp", device="cuda"))
    assert (failure.status, "exclusive mode" in failure.reason) == ("skipped", True)


@pytest.mark.parametrize(
    ("method", "quantity"),
    [
        ("func", "gradient"),
        ("forward_mode", "gradient"),
        ("vmap", "per_sample"),
        ("layerwise", "per_sample"),
    ],
)
def test_cudas_own_dropout_is_left_out_of_forward_and_backward_alike(method, quantity):
    def build(batch_size):
        model = Apply(lambda x, a: torch.native_dropout(a(x), 0.4, True)[0], nn.Linear(3, 3))
        return model, *torch.randn(2, batch_size, 3), nn.MSELoss()

    assert attempt(build, method, quantity=quantity).reason == ""


def test_cudnns_dropout_state_keeps_its_rate():
    class Below(private.OperatorMode):
        def handle(self, name, op, args, kwargs):
            return torch.tensor(args[0])

    with Below(), ConstantDraws():
        rate = torch._cudnn_init_dropout_state(0.25, True, 1, dtype=torch.uint8, device="cpu")
    assert rate == 0.25


def test_cudnn_seeding_itself_is_no_draw_of_the_models():
    with ConstantDraws() as frozen:
        torch.empty((), dtype=torch.long).random_()
    assert not frozen.draws


def test_a_recurrent_layers_dropout_is_not_captured(monkeypatch):
    monkeypatch.setattr(cpu := devices.named("cpu"), "captures", True)
    monkeypatch.setattr(cpu, "require_capturable", devices.named("cuda").require_capturable)
    model = Apply(lambda x, rnn: rnn(x)[0], nn.LSTM(2, 2, 2, dropout=0.1))
    with pytest.raises(gradclock.Unsupported, match="dropout state"):
        gradclock.gradient(model, nn.MSELoss(), "autograd_graph")(*torch.randn(2, 3, 2))


def test_a_failed_capture_raises_the_first_error_and_gives_the_stream_back(monkeypatch):
    streams, graph, device = [], Mock(), cuda.Cuda("cuda")

    @contextmanager
    def on(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    graph.capture_end.side_effect = RuntimeError("the capture was invalidated")
    for name, fake in {
        "CUDAGraph": lambda: graph,
        "Stream": Mock(),
        "get_sync_debug_mode": Mock(),
        "set_sync_debug_mode": Mock(),
        "stream": on,
        "device": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(private, "clear_cublas_workspaces", Mock())
    vars(device).update(wait=Mock(), release=Mock(), memory_of=lambda call: call())
    with pytest.raises(RuntimeError, match="the user's"):
        device.capture(Mock(side_effect=[1, 2, 3, RuntimeError("the user's")]), nullcontext())
    assert (streams, graph.capture_end.call_count) == ([], 1)


@pytest.mark.parametrize("holds_the_weight", [False, True])
def test_a_capture_differentiates_aliases_unless_a_closure_holds_the_weight(holds_the_weight):
    model, data, seen = nn.Linear(3, 3), torch.randn(2, 4, 3), []
    weight = model.weight

    def loss_fn(output, y):
        seen.append(model.weight is weight)
        return F.mse_loss(output, y) + (weight if holds_the_weight else model.weight).square().sum()

    method = Autograd(
        Problem(gradclock.Workload(model, *data, loss_fn), quantities.named("gradient"))
    )
    torch.testing.assert_close(method(*data), method.for_capture(*data)(*data))
    assert seen[-1] == holds_the_weight


@pytest.mark.gpu
def test_a_capture_survives_a_live_loss_and_an_earlier_failure():
    model, (x, y) = nn.Linear(3, 3).cuda(), torch.randn(2, 4, 3, device="cuda")
    reads = gradclock.gradient(model, lambda out, y: out.sum() * y.sum().item(), "autograd_graph")
    with pytest.raises(RuntimeError, match="synchronizing"):
        reads(x, y)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    live = F.mse_loss(model(x), y)
    found = gradclock.gradient(model, F.mse_loss, "autograd_graph")(x, y)
    torch.testing.assert_close(found["weight"], torch.autograd.grad(live, model.weight)[0])


@pytest.mark.gpu
def test_a_graphs_memory_is_counted_as_any_other():
    eager, graph = (
        attempt("small_mlp", m, device="cuda").peak_bytes for m in ("autograd", "autograd_graph")
    )
    assert eager / 2 < graph < 2 * eager + 2**16


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["loop", "layerwise", "auto"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "attention"])
def test_fused_layers_with_dropout(kind, method):
    def build(batch_size):
        if kind == "attention":
            model = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
        else:
            layer = getattr(nn, kind)(16, 16, 2, batch_first=True, dropout=0.3)
            model = Apply(lambda x, layer: layer(x)[0], layer)
        return model, *torch.randn(2, batch_size, 5, 16), nn.MSELoss()

    assert attempt(build, method, quantity="per_sample", device="cuda").reason == ""
