"""TF32 and its kin: off while a result is checked, and never left on for the next case."""

import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradclock
from gradclock import devices
from gradclock.profiler.requests import Diagnose
from gradclock.profiler.roofline import Machine
from gradclock.profiler.survey import survey
from gradclock.runner.factories.built import BuiltCase
from gradclock.torch_ext import private, switches
from gradclock.torch_ext.switches import Switches
from support import Apply, attempt, entry

BACKENDS = torch.backends
SETTERS = [
    *(lambda v=v: torch.set_float32_matmul_precision(v) for v in ("highest", "high", "medium")),
    *(lambda v=v: setattr(BACKENDS.cudnn, "allow_tf32", v) for v in (True, False)),
    *(lambda v=v: setattr(BACKENDS.cuda.matmul, "allow_tf32", v) for v in (True, False)),
    *(lambda v=v: setattr(BACKENDS, "fp32_precision", v) for v in ("tf32", "ieee")),
    lambda: setattr(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"),
]


@pytest.fixture(autouse=True)
def put_back():
    before = Switches.read()
    yield
    before.apply()


def test_each_case_gets_its_own_precisions_back():
    draw, seen = random.Random(0), [Switches.read()]
    for _ in range(200):
        draw.choice(SETTERS)()
        seen.append(Switches.read())
        (earlier := draw.choice(seen)).apply()
        assert Switches.read() == earlier


@pytest.mark.parametrize("level", ["highest", "high", "medium"])
def test_torchs_older_flags_stay_readable(level):
    torch.set_float32_matmul_precision(level)
    before = Switches.read()
    full = switches.in_full(before.precisions, (*switches.CPU_BACKENDS, *switches.CUDA_BACKENDS))
    replace(before, precisions=full).apply()
    assert (torch.get_float32_matmul_precision(), BACKENDS.cudnn.allow_tf32) == ("highest", False)
    before.apply()
    assert (torch.get_float32_matmul_precision(), BACKENDS.cudnn.allow_tf32) == (level, True)


def rounding(batch_size=8):
    """Where rounding is allowed, its result depends on the batch size, as a TF32 kernel's does."""

    def layer(x, linear):
        rounds = torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        return linear(x) * (1 + len(x) * rounds)

    torch.set_float32_matmul_precision("medium")
    return (
        Apply(layer, nn.Linear(4, 2)),
        torch.randn(batch_size, 4),
        torch.randn(batch_size, 2),
        nn.MSELoss(),
    )


@pytest.mark.parametrize("method", ["layerwise", "layerwise_compiled"])
def test_a_case_is_checked_in_full_precision_and_timed_as_built(method, monkeypatch):
    monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)
    result = attempt(rounding, method, quantity="per_sample")
    assert (result.reason, result.rel_error < 1e-6) == ("", True)
    timed = BuiltCase(entry(rounding, method, quantity="per_sample")).start()
    [checked, *_], first = timed.found(random=False), timed.found(random=False, in_full=False)
    assert not torch.allclose(next(first)["layers.0.bias"], checked["layers.0.bias"], rtol=0.5)


def test_fp32_turns_rounding_off_and_is_unsupported_where_there_is_none():
    BuiltCase(entry(rounding, precision="fp32")).activate()
    assert BACKENDS.mkldnn.matmul.fp32_precision == "ieee"
    assert attempt(rounding, precision="fp32").status == "ok"
    assert "full float32" in attempt("wide_mlp", precision="fp32").reason


def test_a_function_checks_in_full_precision_and_leaves_the_callers():
    model, x, y, loss_fn = rounding()
    gradclock.per_sample(model, loss_fn, "layerwise")(x, y)
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["as_built", "fp32"])
@pytest.mark.parametrize("method", ["vmap", "layerwise", "layerwise_graph"])
def test_tf32_convolutions_make_no_method_wrong(method, precision):
    result = attempt("cnn", method, quantity="per_sample", device="cuda", precision=precision)
    assert result.reason == ""


class Rounded(torch.autograd.Function):
    """The identity, whose backward keeps TF32's ten bits where that is allowed."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda *_: None)
    jvp = staticmethod(lambda ctx, tangent: tangent)

    @staticmethod
    def backward(ctx, g):
        return g.half().float() if BACKENDS.cudnn.conv.fp32_precision == "tf32" else g


@pytest.fixture
def cpu_with_tf32(monkeypatch):
    monkeypatch.setattr(cpu := devices.named("cpu"), "backends", switches.CUDA_BACKENDS)
    monkeypatch.setattr(cpu, "has_tf32", True)
    return cpu


@pytest.mark.parametrize("method", ["jacfwd", "jacrev", "loop"])
def test_a_jacobians_test_on_each_call_allows_for_tf32(method, cpu_with_tf32):
    model = nn.Sequential(Apply(Rounded.apply), linear := nn.Linear(2, 2))
    found = gradclock.jacobian(model, method)(torch.randn(64, 2))
    torch.testing.assert_close(found, linear.weight.expand(64, 2, 2), rtol=1e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["jacfwd", "jacrev", "loop", "jacfwd_compiled"])
def test_tf32_convolutions_make_no_jacobian_wrong(method):
    model = nn.Sequential(nn.Conv2d(2, 64, 3, padding=1), nn.Tanh(), nn.Conv2d(64, 8, 3)).cuda()
    x = torch.randn(32, 2, 4, 4, device="cuda")
    found = gradclock.jacobian(model, method)(x)[0]
    expected = torch.autograd.functional.jacobian(model, x[0])
    assert (found - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize(
    ("name", "is_tf32"),
    [("addmm", False), ("convolution", True), ("convolution_backward", True), ("_cudnn_rnn", True)],
)
def test_an_operators_floor_is_at_its_own_backends_precision(name, is_tf32, cpu_with_tf32):
    def seconds(*_):
        return 1 if BACKENDS.cuda.matmul.fp32_precision == "tf32" else 8

    before, machine = Switches.read(), Machine(cpu_with_tf32)
    machine._seconds = seconds
    op = SimpleNamespace(name=name, flops=1, inputs=[SimpleNamespace(dtype="torch.float32")])
    assert machine.arithmetic_s(op) * machine.flops_per_s("torch.float32") == 1 / 8**is_tf32
    assert Switches.read() == before


@pytest.mark.parametrize(("precision", "is_offered"), [("tf32", False), ("ieee", True)])
def test_tf32_is_offered_unless_it_was_set_in_the_newer_way(precision, is_offered, cpu_with_tf32):
    def build(batch_size=4):
        from torch.backends import cuda

        cuda.matmul.fp32_precision = precision
        return nn.Linear(2, 2), *torch.randn(2, batch_size, 2), nn.MSELoss()

    assert ("tf32" in survey(Diagnose(entry(build), Path(), 0)).proposals) == is_offered
