"""Every use of torch's private API. `tests/test_torch_private.py` pins what each one does."""

import logging
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from itertools import compress
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from gradclock.errors import Moved, summary

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def _moved(feature: str, error: Exception) -> Moved:
    return Moved(
        f"{feature} needs a private part of torch that torch {torch.__version__} has changed "
        f"({summary(error, 120)}). Upgrade gradclock, or install an earlier torch."
    )


def _serves(feature: str) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]:
    """Turn the function's own failure to find or call a name into `Moved`."""

    def decorate(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        @wraps(function)
        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, TypeError) as error:
                inner = error.__traceback__ and error.__traceback__.tb_next
                if inner and inner.tb_next:  # raised by what it called
                    raise
                raise _moved(feature, error) from None

        return guarded

    return decorate


try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError as error:
    _NO_MODES = _moved("Checking a result", error)

    class TorchDispatchMode:  # type: ignore[no-redef]
        def __init__(self) -> None:
            raise _NO_MODES


def _with_memory(zeros: Tensor) -> Tensor:
    return torch.zeros(zeros.shape, dtype=zeros.dtype, device=zeros.device)


@_serves("Checking a result")
def _never_compile(code: CodeType) -> None:
    """Nor anything that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


class OperatorMode(TorchDispatchMode):
    """While active, every ATen operator goes through `handle`, in backward too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's way to do that imports the compiler, and slows each operator. See `__enter__`."""
        return False

    def __enter__(self) -> Self:
        _never_compile(OperatorMode.__torch_dispatch__.__code__)
        return super().__enter__()

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        # Forward mode leaves zeros that have no memory, and under a mode a kernel would read them.
        for a in args:
            if type(a) is Tensor and a._is_zerotensor():
                args = tuple(_with_memory(a) if b is a else b for b in args)
        return self.handle(op.overloadpacket.__name__, op, args, kwargs or {})


class BesideCompiler(OperatorMode):
    """`torch.compile` compiles under such a mode, where under another it runs eagerly."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@_serves("Checking a result")
def named_arguments(op: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    """In order, with the defaults that the dispatcher leaves out."""
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@_serves("Following the samples")
def writes_an_argument(op: Any) -> bool:
    return op._schema.is_mutable


@_serves("Following the samples")
def has_storage(tensor: Tensor) -> bool:
    """A lazy device's tensor wraps one that has none, and asking for it ends the process."""
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


@_serves("Following the samples")
def without_top_mode() -> Any:
    return torch.utils._python_dispatch._pop_mode_temporarily()


@_serves("Following backward to its lines")
def next_sequence_number() -> int:
    return torch.autograd._get_sequence_nr()


@_serves("Following backward to its lines")
def sequence_number(node: Any) -> int:
    """When an autograd node was made, on the scale of `next_sequence_number`."""
    return node._sequence_nr()


@_serves("Following backward to its lines")
def running_node() -> Any:
    """The autograd node that this thread is executing, or None outside backward."""
    return torch._C._current_autograd_node()


@_serves("Following backward to its lines")
def stored_shape(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """The shape of a sparse or nested tensor, and how many elements it stores."""
    if tensor.is_nested:
        return (tensor.numel(),), tensor.numel()
    stored = (
        tensor._values() if tensor.is_sparse else tensor if tensor.is_mkldnn else tensor.values()
    )
    return tuple(tensor.shape), stored.numel()


@_serves("Noticing changes")
def write_count(tensor: Tensor) -> int:
    """Rises with each in-place change of the tensor."""
    return tensor._version


@_serves("Noticing changes")
def is_transformed(tensor: Tensor) -> bool:
    """Whether it is one of `torch.func`'s stand-ins, which has no memory."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@_serves("The layerwise method")
def outputs_of(node: Any) -> Sequence[Any]:
    """The `shape`, `dtype` and `device` of each result of an autograd node's operator."""
    return node._input_metadata


@_serves("The layerwise method")
def saved_setting(node: Any, name: str) -> Any:
    """An argument that the operator kept. A negative integer comes back plus 2**64."""
    return getattr(node, f"_saved_{name}")


@cache
def _axis_arguments(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if re.fullmatch("_saved_dim[s01]?", name)]


def dimensions(node: Any, rank: int) -> list[int]:
    """The axes that the operator's `dim` arguments name."""
    axes: list[int] = []
    for name in _axis_arguments(node.__class__):
        value = getattr(node, name)
        axes += () if value is None else value if isinstance(value, tuple) else (value,)
    return [(axis - (axis >> 63 << 64)) % max(rank, 1) for axis in axes]


@_serves("The layerwise method")
def saved_tensor(node: Any, name: str) -> Any:
    """A checkpoint hands out each tensor once, so it is asked through a copy of the receipt."""
    saved = getattr(node, f"_raw_saved_{name}")
    if saved.unpack_hook is not None and isinstance(saved.data, torch.utils.checkpoint._Holder):
        tensor = saved.unpack_hook(SimpleNamespace(handles=ChainMap({}, saved.data.handles)))
    else:
        tensor = getattr(node, f"_saved_{name}")
    return tensor if tensor is None else tensor.detach()


@_serves("The layerwise method")
def run_node(node: Any, gradients: Sequence[Tensor | None]) -> list[Any]:
    """Its backward, outside a backward pass: an entry for each input, not yet summed to size."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        found = node(*gradients)
        return list(found) if isinstance(found, tuple) else [found]
    filled = [
        torch.zeros(o.shape, dtype=o.dtype, device=o.device) if g is None else g
        for g, o in zip(gradients, outputs_of(node), strict=True)
    ]
    found = node.apply(*filled)
    wanted = compress(found if isinstance(found, tuple) else [found], node.needs_input_grad)
    return [parent and next(wanted) for parent, _ in node.next_functions]


def weight_norm() -> Any:
    """What a function mode sees of it. It takes the direction, the length and the axis."""
    return vars(torch).get("_weight_norm")


@_serves("Compiling")
def require_later(condition: Tensor, message: str) -> None:
    """An assertion that a recording repeats, as it does not wait for the value."""
    torch._assert_async(condition, message)


@_serves("Noticing changes")
def tensor_facts(tensors: list[Tensor]) -> list[Any]:
    """What a method may have built on: whether each is trainable, its memory and its hooks."""
    return [(t.requires_grad, t.data_ptr(), t.shape, *(t._backward_hooks or ())) for t in tensors]


@_serves("Noticing changes")
def gradient_hooks(tensors: Iterable[Tensor]) -> list[Any]:
    """Each dict, if not empty, of the hooks that see a gradient and may change it."""
    return [hooks for t in tensors if (hooks := t._backward_hooks)]


@_serves("Following a script")
def is_hooked(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@_serves("Following a script")
def backward_engine() -> tuple[Any, str]:
    """The holder and name of the function that both `backward` and `autograd.grad` call."""
    return torch.autograd, torch.autograd._engine_run_backward.__name__


def backward_options(more: tuple, named: dict[str, Any]) -> tuple[bool, tuple[Any, ...]]:
    """From that function's later arguments: whether it is in a forward pass, and its inputs."""
    _, creates_graph, inputs = more[:3]
    return creates_graph and not named.get("accumulate_grad"), tuple(inputs)


@_serves("Following a script")
def loader_iterator() -> type:
    """The class whose `__next__` gives every `DataLoader`'s batches."""
    return torch.utils.data.dataloader._BaseDataLoaderIter


@_serves("Checking a script")
def loader_indices() -> tuple[type, str]:
    """The class and name of the method that gives the indices of a loader's next batch."""
    kind: Any = loader_iterator()
    return kind, kind._next_index.__name__


class LoaderProgress(NamedTuple):
    left: int | None  # batches, unless the loader is a stream or has no length
    order: Any  # an object that is new in each pass
    has_workers: bool


@_serves("Checking a script")
def loader_progress(batches: Any) -> LoaderProgress:
    left = None
    if not isinstance(batches._dataset, torch.utils.data.IterableDataset):
        with suppress(TypeError):
            left = len(batches) - batches._num_yielded
    return LoaderProgress(left, batches._sampler_iter, batches._num_workers > 0)


@_serves("Checking a script")
def skip_batches(batches: Any, count: int) -> None:
    """Leave out a loader's next batches. Only those that its workers have begun are loaded."""
    begun = min(count, batches._send_idx - batches._rcvd_idx) if batches._num_workers else 0
    for _ in range(count - begun):
        next(batches._sampler_iter, None)
    for _ in range(begun):
        batches._next_data()
    batches._num_yielded += count


@_serves("Checking a script")
def autocast_switch(context: torch.autocast, enabled: bool | None) -> bool:
    """Whether it was enabled. Unless `enabled` is None, it is that from now on."""
    before = context._enabled
    context._enabled = before if enabled is None else enabled
    return before


@_serves("Checking a script")
def replace_composite(name: str, kernel: Callable[..., Tensor]) -> Any:
    """Replace an operator made of others, for the compiler too, while the result is held."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "CompositeImplicitAutograd")
    operator = getattr(torch.ops.aten, name).default
    operator.py_kernels.update(dict.fromkeys(operator.py_kernels, kernel))
    operator._dispatch_cache.clear()
    return library


@_serves("Checking a script")
def wrap_kernel(name: str, wrapper: Callable[..., Tensor]) -> Any:
    """While the result is held, `wrapper` gets the operator's kernel, and then its arguments."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        return wrapper(partial(operator.redispatch, below), *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


@_serves("Checking a script")
def compile_for_checking() -> None:
    """Have compiled code draw as torch does, and cache its graphs apart from the timed ones."""
    from torch._inductor import config

    config.fallback_random = True
    torch.compiler.config.cache_key_tag += "check"


@_serves("The torch_compile method")
def active_modes() -> list[Any]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


@_serves("Following a script")
def without_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


@_serves("Taking a gradient")
def accumulation_hooks(tensors: list[Tensor]) -> list[Any]:
    """Each dict, if not empty, of the hooks that run once a `.grad` is written."""
    return [hooks for t in tensors if (hooks := t._post_accumulate_grad_hooks)]


@_serves("Noticing changes")
def global_hooks() -> list[Mapping[int, Any]]:
    home = nn.modules.module
    return [home._global_forward_hooks, home._global_forward_pre_hooks, home._global_backward_hooks]


@_serves("Noticing changes")
def has_backward_hooks(model: nn.Module) -> bool:
    return any(m._backward_hooks or m._backward_pre_hooks for m in model.modules())


@_serves("Noticing changes")
def has_hooks(modules: list[nn.Module]) -> bool:
    """Whether calling any of them does more than its class's `forward`."""
    return any(global_hooks()) or any(
        m._forward_hooks
        or m._forward_pre_hooks
        or m._backward_hooks
        or m._backward_pre_hooks
        or "forward" in vars(m)
        for m in modules
    )


@_serves("Compiling")
def trace(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """The operators that one call runs, backward included, as a graph module."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(*tensors)


@_serves("The layerwise method")
def is_tracing() -> bool:
    """Whether `trace` is recording this thread's operators."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


@_serves("Compiling")
def compile_graph(graph: Any, tensors: list[Any]) -> Any:
    """Inductor, the backend of `torch.compile`, without Dynamo's guards or eager fallback.

    Its cache of whole graphs needs a tracing context, and overlooks which inputs share memory.
    """
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    homes = [t.untyped_storage().data_ptr() for t in tensors]
    sharing = [(homes.index(at), t.storage_offset()) for at, t in zip(homes, tensors, strict=True)]
    config: Any = torch.compiler.config
    context = torch._guards.TracingContext(torch._subclasses.FakeTensorMode(shape_env=ShapeEnv()))
    with (
        torch._guards.tracing(context),
        config.patch(cache_key_tag=f"{config.cache_key_tag}{sharing}"),
    ):
        return compile_fx(graph, tensors, ignore_shape_env=True)


@_serves("Compiling")
def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


@_serves("Counting compilations")
def compilations() -> int:
    """How many frames `torch.compile` has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["frames"]["total"] + counters["stats"]["unique_graphs"]


@_serves("The torch_compile method")
def make_room_to_compile() -> None:
    """Allow each function another eight versions, before it would quietly run eagerly."""
    config: Any = torch._dynamo.config
    config.recompile_limit += 8
    config.accumulated_recompile_limit += 8


@_serves("Counting graph breaks")
def _graph_break_log() -> logging.Logger:
    return torch._logging.getArtifactLogger("torch._dynamo.symbolic_convert", "graph_breaks")


@contextmanager
def graph_breaks() -> Iterator[list[tuple[list[tuple[str, int]], str]]]:
    """Fill the list with each break's stack and reason. All that was compiled is forgotten."""
    found: list[tuple[list[tuple[str, int]], str]] = []

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if first := re.match(r"Graph break.* in user code at (.+):(\d+)\n", text):
            stack = re.findall(
                r'File "(.+)", line (\d+)', text.rpartition("User code traceback")[2]
            )
            reason = re.search(r"(?m)^(.+)\n +Explanation:", text)
            frames = [(file, int(line)) for file, line in stack or [first.groups()]]
            found.append((frames, reason[1].rpartition("Reason: ")[2] if reason else "unsupported"))
        return False

    log = _graph_break_log()
    level = log.level
    torch.compiler.reset()
    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    try:
        yield found
    finally:
        log.removeFilter(note)
        log.setLevel(level)
        torch.compiler.reset()


def runs_compiled(code: CodeType) -> bool:
    """Whether it is the function that `torch.compile` puts around the user's."""
    return code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename


@_serves("Finding vmap's slow operators")
def warn_of_vmap_fallbacks(enabled: bool) -> None:
    functorch: Any = torch._C._functorch
    functorch._set_vmap_fallback_warning_enabled(enabled)


@_serves("Capturing a CUDA graph")
def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def preload() -> None:
    """Import what would otherwise slow down each worker's first call."""
    with suppress(ImportError):
        import torch._dynamo  # noqa: F401


class Event(NamedTuple):
    """A profiler event. Times are nanoseconds on the scale of `time.time_ns`."""

    name: str
    start: int
    duration: int
    nbytes: int
    on_gpu: bool
    id: int
    launched_by: int


@_serves("Profiling")
def _start_profiler(device: str | None, operators: bool) -> None:
    scopes = set() if operators else {torch._C._profiler.RecordScope.USER_SCOPE}
    profile = torch.autograd.profiler.profile(
        use_device=device, profile_memory=True, use_kineto=True
    )
    config, activities = profile.config(), profile.kineto_activities
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]


@_serves("Profiling")
def _stop_profiler() -> list[Event]:
    raw: Any = torch.autograd._disable_profiler()
    cpu, events = torch.autograd.DeviceType.CPU, []
    for e in raw.events():
        ids = e.correlation_id(), e.linked_correlation_id()
        events.append(
            Event(e.name(), e.start_ns(), e.duration_ns(), e.nbytes(), e.device_type() != cpu, *ids)
        )
    return sorted(events, key=lambda event: event.start)


@contextmanager
def profiled(device: str | None = None, operators: bool = True) -> Iterator[list[Event]]:
    """Fill the list, on exit, with operators, kernels and `[memory]` events, oldest first.

    This reads the raw events: the public profiler takes minutes to build its tree of a large run.
    """
    events: list[Event] = []
    _start_profiler(device, operators)
    try:
        yield events
    finally:
        events += _stop_profiler()
