"""What we assume of each private torch API, so that a new torch fails here first."""

import gc
import re
import sys
import time
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import gradclock
from gradclock.profiler.traces import reading
from gradclock.torch_ext import frames
from gradclock.torch_ext import private as private
from support import ROOT, attempt

pytestmark = pytest.mark.end_to_end


def test_no_other_module_touches_a_private_name_of_torch():
    for path in (ROOT / "pipeline").rglob("*.py"):
        pattern = r"torch(\.\w+)*\._[a-zA-Z]|\._(parameters|modules|version|base|schema)\b"
        assert path.parent.name == "private" or not re.search(pattern, path.read_text()), path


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


def test_backward_and_grad_both_go_through_the_engine_function(monkeypatch):
    holder, name = private.backward_engine()
    plain, seen = getattr(holder, name), []

    def engine(outputs, given, *more, **named):
        seen.append(private.backward_options(more, named))
        return plain(outputs, given, *more, **named)

    monkeypatch.setattr(holder, name, engine)
    x = torch.ones((), requires_grad=True)
    x.sin().backward()
    torch.autograd.grad(x.sin(), x)
    torch.autograd.grad(x.sin(), x, create_graph=True)
    assert seen == [(False, ()), (False, (x,)), (True, (x,))]
    assert not private.is_hooked(x)
    x.register_post_accumulate_grad_hook(print)
    assert private.is_hooked(x)


def test_a_loader_takes_its_indices_from_a_known_method(monkeypatch):
    monkeypatch.setattr(*private.loader_indices(), lambda _: [3, 0])
    batches = iter(torch.utils.data.DataLoader(range(4), 2))
    assert private.loader_iterator().__next__(batches).tolist() == [3, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_can_skip_batches(workers):
    batches = iter(torch.utils.data.DataLoader(range(20), 2, num_workers=workers))
    next(batches)
    private.skip_batches(batches, 7)
    progress = private.loader_progress(batches)
    assert (progress.left, progress.has_workers) == (2, bool(workers))
    assert [batch.tolist() for batch in batches] == [[16, 17], [18, 19]]


def test_autocast_can_be_switched_off():
    context = torch.autocast("cpu")
    assert private.autocast_switch(context, False)
    with context:
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32


def test_a_compiled_call_goes_through_a_known_function():
    assert private.runs_compiled(torch.compile(lambda x: x, backend="eager").__code__)
    assert not private.runs_compiled(torch.compiler.disable(lambda x: x).__code__)


def test_modes_can_be_suspended():
    with private.OperatorMode(), private.without_modes():  # its `handle` would raise
        assert torch.ones(1).item() == 1


def test_sequence_numbers_count_nodes():
    number = private.next_sequence_number()
    node = torch.ones(1, requires_grad=True).sin().grad_fn
    assert (private.sequence_number(node), private.next_sequence_number()) == (number, number + 1)


def test_a_sparse_tensor_tells_how_much_it_stores():
    assert private.stored_shape(torch.eye(3).to_sparse()) == ((3, 3), 3)


def test_a_write_to_a_view_is_counted():
    x = torch.zeros(2)
    x[0].add_(1)
    assert private.write_count(x) == 1


def test_a_node_tells_its_outputs_and_settings_and_runs_alone():
    node = torch.ones(2, 3, 4, requires_grad=True).sum((0, -1), keepdim=True).grad_fn
    [output] = private.outputs_of(node)
    assert (tuple(output.shape), output.dtype) == ((1, 3, 1), torch.float32)
    assert (private.dimensions(node, 3), private.saved_setting(node, "keepdim")) == ([0, 2], True)
    assert private.run_node(node, [torch.ones(1, 3, 1)])[0].shape == (2, 3, 4)


def test_a_checkpoints_tensor_can_be_read_before_its_node_needs_it():
    x, seen = torch.ones(1, requires_grad=True), []
    y = torch.utils.checkpoint.checkpoint(lambda x: (2 * x).square(), x, use_reentrant=False)
    y.grad_fn.register_prehook(lambda _: seen.append(private.saved_tensor(y.grad_fn, "self")))
    y.backward()
    assert (seen, x.grad) == ([2], 8)


def test_generated_code_is_not_the_users_whatever_its_folder(monkeypatch, tmp_path):
    from torch._inductor.codecache import PyCodeCache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    _, file = PyCodeCache.write("")
    assert file.startswith(str(tmp_path))
    assert (frames.rank(file), frames.rank(str(tmp_path / "m.py"))) == (frames.HIDDEN, frames.USER)


def test_each_compilation_is_told_of_even_after_a_reset(monkeypatch):
    from torch._dynamo import callback_handler

    monkeypatch.setattr(callback_handler, "__dict__", dict(vars(callback_handler)))
    private.on_compiling((told := []).append)
    torch.compiler.reset()
    torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(1))
    assert told == [True, False]


def test_an_operator_mode_can_step_aside_and_knows_what_writes():
    seen = []

    class Watch(private.OperatorMode):
        def handle(self, name, op, args, kwargs):
            seen.append((name, private.writes_an_argument(op)))
            return op(*args, **kwargs)

    x = torch.ones(1)
    with Watch():
        x.sin()
        with private.without_top_mode():
            x.cos()
        x.tan_()
    assert seen == [("sin", False), ("tan_", True)]


def test_an_operator_mode_is_never_compiled():
    class Watch(private.OperatorMode):
        def handle(self, name, op, args, kwargs):
            return op(*args, **kwargs) + torch.compiler.is_compiling()

    x = torch.zeros(1)
    with Watch():
        found = torch.compile(torch.sin, backend="eager")(x)
    assert found == 0


def test_a_storage_keeps_its_python_object():
    x = torch.ones(2)
    key = weakref.ref(x.untyped_storage())
    gc.collect()
    assert key() is x[1:].untyped_storage()
    del x
    assert key() is None


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build")
def test_cublas_workspaces_can_be_cleared():
    assert callable(torch._C._cuda_clearCublasWorkspaces)


def test_a_gradient_hook_is_seen():
    weight = torch.ones(1, requires_grad=True)
    with weight.register_hook(print):
        assert private.gradient_hooks([weight])
    assert not private.gradient_hooks([weight])


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen[func] = args
        return func(*args, **kwargs or {})


def test_hooks_on_accumulation_are_live():
    weight, calls = torch.ones(1, requires_grad=True), []
    weight.register_post_accumulate_grad_hook(calls.append)
    [hooks] = private.accumulation_hooks([weight, torch.ones(1)])
    hooks.clear()
    weight.sum().backward()
    assert not calls


def test_a_modules_own_members():
    layer = nn.Linear(1, 1)
    facts = private.tensor_facts([layer.bias])
    with layer.bias.register_hook(print):
        assert private.tensor_facts([layer.bias]) != facts
    with nn.modules.module.register_module_forward_hook(print):
        assert any(private.global_hooks())
    assert not private.has_hooks([layer])
    with layer.register_forward_hook(print):
        assert private.has_hooks([layer])


def test_a_trace_holds_backward_and_compiles():
    def gradient(x):
        assert private.is_tracing()
        return [torch.autograd.grad(x.square().sum(), x)[0]]

    graph = private.trace(gradient, torch.ones(3, requires_grad=True))
    assert not private.is_tracing()
    assert private.has_cpp_compiler()
    assert private.compile_graph(graph, [torch.ones(3)])(torch.arange(3.0))[0].tolist() == [0, 2, 4]


def test_a_graph_is_cached_apart_from_one_whose_inputs_share_memory():
    def compiled(*tensors):
        graph = private.trace(lambda a, b: [a.add_(1) + b], torch.zeros(3), torch.zeros(3))
        return private.compile_graph(graph, list(tensors))(*tensors)[0].tolist()

    assert compiled(torch.zeros(3), torch.zeros(3)) == [1, 1, 1]
    shared = torch.zeros(3)
    assert compiled(shared, shared.detach()) == [2, 2, 2]
    hits = (counts := torch._dynamo.utils.counters["aot_autograd"])["autograd_cache_hit"]
    assert compiled(torch.zeros(3), torch.zeros(3)) == [1, 1, 1]
    assert counts["autograd_cache_hit"] == hits + 1


def test_the_compiler_works_beside_a_mode_and_after_many_versions():
    class Beside(private.BesideCompiler):
        def handle(self, name, op, args, kwargs):
            return op(*args, **kwargs)

    graphs, limit = [], torch._dynamo.config.recompile_limit
    function = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    with torch._dynamo.config.patch(recompile_limit=limit), Beside() as mode:
        assert private.active_modes() == [mode]
        private.make_room_to_compile()
        for size in range(limit + 2):
            function(torch.ones(size))
    assert len(graphs) == limit + 2


def test_a_graph_break_is_logged_with_its_line():
    def broken(x):
        print(end="")
        return x + 1

    with private.graph_breaks() as breaks:
        torch.compile(broken, backend="eager")(torch.ones(1))
    assert breaks[0][0][-1] == (__file__, broken.__code__.co_firstlineno + 1)


def test_a_mode_is_given_zeros_that_have_memory():
    class Watch(private.OperatorMode):
        def handle(self, name, op, args, kwargs):
            assert name != "cos" or args[0].data_ptr()
            return op(*args, **kwargs)

    zeros = torch._efficientzerotensor(3)
    with Watch():
        found = zeros.cos()
    assert found.tolist() == [1, 1, 1]


def test_a_mode_sees_weight_norm_with_its_direction_first():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    with Recorder() as mode:
        layer(torch.ones(3))
    direction, length, axis = mode.seen[private.weight_norm()]
    assert (direction.shape, length.shape, axis) == ((2, 3), (2, 1), 0)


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
    assert torch.vmap(lambda x: x * private.is_transformed(x))(torch.ones(1)) == 1
    assert "batching rule for aten::histc" in str(caught[0].message)


def test_the_profiler_sees_memory_and_its_trace_is_on_the_wall_clock():
    with private.memory_changes() as changes:
        torch.ones(250)
    assert changes == [1000, -1000]
    with private.traced(path := Path("trace.json")):
        start = time.time_ns()
        torch.ones(250)
        end = time.time_ns()
    events = reading.read(path)
    moment = reading.base_time_ns(path) + 1000 * events.origin_us
    assert ("aten::ones" in events.texts, start - 10**6 <= moment <= end + 10**6) == (True, True)


def test_a_moved_profiler_costs_a_case_only_its_memory_figure(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_prepare_profiler")
    result = attempt("small_mlp")
    assert (result.status, result.peak_bytes) == ("ok", None)
    assert torch.__version__ in result.note


def test_a_moved_counter_of_compilations_is_noted(monkeypatch):
    monkeypatch.delattr("torch._dynamo.utils.counters")
    result = attempt("small_mlp")
    assert result.status == "ok"
    assert "Counting compilations" in result.note


def test_a_moved_tracer_fails_only_the_compiled_methods(monkeypatch):
    monkeypatch.delattr("torch.fx.experimental.proxy_tensor.make_fx")
    result = attempt("small_mlp", "autograd_compiled")
    assert result.status == "unsupported"
    assert torch.__version__ in result.reason
    assert attempt("small_mlp", "autograd").status == "ok"


def test_a_moved_sequence_number_fails_the_feature_that_needs_it(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")
    version = re.escape(torch.__version__)
    with pytest.raises(gradclock.Unsupported, match=version), gradclock.forbid_scalar_reads():
        torch.ones(1)


def test_a_mistake_in_traced_code_is_not_blamed_on_torch():
    with pytest.raises(AttributeError, match="nonsense"):
        private.trace(lambda x: x.nonsense, torch.ones(1))


def test_a_node_shows_what_it_saves_until_backward_has_run():
    x = torch.ones(3, requires_grad=True)
    y = x.exp()
    assert [each.data_ptr() for each in private.saved_by(y.grad_fn)] == [y.data_ptr()]
    y.sum().backward()
    assert [each for each in private.saved_by(y.grad_fn) if each is not None] == []


def test_a_sparse_tensor_shows_its_parts_before_it_is_coalesced():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (4,), check_invariants=True)
    assert [part.numel() for part in private.sparse_parts(sparse)] == [2, 2]


def test_a_collective_is_launched_and_waited_for_under_its_own_name(monkeypatch):
    def noting(plain, kind):
        def call(*args, **named):
            seen.append((kind, private.collective_name(sys._getframe())))
            return plain(*args, **named)

        return call

    seen, store = [], torch.distributed.HashStore()
    places = {"launch": private.collective_launches(), "wait": private.collective_waits()}
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for kind, found in places.items():
            for holder, name in found:
                monkeypatch.setattr(holder, name, noting(getattr(holder, name), kind))
        torch.distributed.all_reduce(torch.ones(1))
        private.default_store().set("key", "value")
        assert private.default_store().get("key") == b"value"
    finally:
        torch.distributed.destroy_process_group()
    assert seen == [("launch", "all_reduce"), ("wait", "all_reduce")]


def test_a_callback_runs_after_the_last_node_of_a_backward_pass():
    x, seen = torch.ones((), requires_grad=True), []
    y = x.exp()
    y.grad_fn.register_prehook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [y.item()]
