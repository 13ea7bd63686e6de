"""What we assume of each private torch API, so that a new torch fails here first."""

import re
import time
import warnings

import torch
from torch import nn

from gradclock import torch_private as private
from support import ROOT


def test_no_other_module_touches_a_private_name_of_torch():
    for path in (ROOT / "pipeline").rglob("*.py"):
        pattern = r"torch(\.\w+)*\._[a-zA-Z]|\._(parameters|modules|version|base|schema)\b"
        assert path.name == "torch_private.py" or not re.search(pattern, path.read_text()), path


def test_an_operator_mode_sees_backward_and_its_running_node():
    seen = {}

    class Watch(private.OperatorMode):
        def handle(self, name, op, args, kwargs):
            seen[name] = private.named_arguments(op, args, kwargs), private.running_node()
            return op(*args, **kwargs)

    x = torch.ones(1, requires_grad=True)
    with Watch():
        x.sin().backward()
        torch.ones(1).bernoulli_()
    assert (seen["bernoulli_"][0]["p"], seen["bernoulli_"][1]) == (0.5, None)
    assert seen["cos"][1].name() == "SinBackward0"


def test_sequence_numbers_count_nodes():
    number = private.next_sequence_number()
    node = torch.ones(1, requires_grad=True).sin().grad_fn
    assert (private.sequence_number(node), private.next_sequence_number()) == (number, number + 1)


def test_views_and_writes():
    x = torch.zeros(2)
    x[0].add_(1)
    assert (private.view_base(x[0]) is x, private.view_base(x), private.write_count(x)) == (
        True,
        None,
        1,
    )


def test_a_modules_own_members():
    layer = nn.Linear(1, 1)
    own = private.swap_parameters(layer, {"weight": torch.zeros(1, 1), "bias": None})
    assert layer(torch.ones(1)) == 0
    private.swap_parameters(layer, own)
    assert private.own_parameters(layer)["bias"] is layer.bias
    assert dict(private.own_modules(nn.Sequential(layer))) == {"0": layer}
    assert not private.has_hooks([layer])
    with layer.register_forward_hook(print):
        assert private.has_hooks([layer])
    assert all(issubclass(kind, private.BatchNorm) for kind in (nn.BatchNorm3d, nn.SyncBatchNorm))


def test_a_trace_holds_backward_and_compiles():
    def gradient(x):
        assert private.is_tracing()
        return [torch.autograd.grad(x.square().sum(), x)[0]]

    graph = private.trace(gradient, torch.ones(3, requires_grad=True))
    assert not private.is_tracing()
    assert private.has_cpp_compiler()
    assert private.compile_graph(graph, [torch.ones(3)])(torch.arange(3.0))[0].tolist() == [0, 2, 4]


def test_compilations_are_counted():
    private.preload()
    before = private.compilations()
    function = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    function(torch.ones(1))
    after = private.compilations()
    function(torch.ones(1))
    assert before < after == private.compilations()


def test_vmap_warns_of_a_fallback():
    private.warn_of_vmap_fallbacks(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.vmap(torch.histc)(torch.ones(2, 2))
    assert "batching rule for aten::histc" in str(caught[0].message)


def test_profiler_events_are_on_the_wall_clock():
    start = time.time_ns()
    with private.profiled() as events:
        torch.ones(250)
    assert [event.nbytes for event in events if event.name == "[memory]"] == [1000, -1000]
    assert (
        start - 10**6 <= next(e.start for e in events if e.name == "aten::ones") <= time.time_ns()
    )
