"""Every use of torch's private API. `tests/test_torch_private.py` pins what each one does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = nn.modules.batchnorm._BatchNorm
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr


class OperatorMode(TorchDispatchMode):
    """While active, every ATen operator goes through `handle`, in backward too."""

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self.handle(op.overloadpacket.__name__, op, args, kwargs or {})


def named_arguments(op: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    """In order, with the defaults that the dispatcher leaves out."""
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def sequence_number(node: Any) -> int:
    """When an autograd node was made, on the scale of `next_sequence_number`."""
    return node._sequence_nr()


def running_node() -> Any:
    """The autograd node that this thread is executing, or None outside backward."""
    return torch._C._current_autograd_node()


def write_count(tensor: Tensor) -> int:
    """Rises with each in-place change of the tensor."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def swap_parameters(module: nn.Module, replacement: dict[str, Any]) -> dict[str, Any]:
    """Give the module other tensors as its own parameters, and return the ones it had."""
    previous = module._parameters
    module.__dict__["_parameters"] = replacement
    return previous


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    return module._parameters


def own_modules(module: nn.Module) -> Mapping[str, Any]:
    return module._modules


def has_hooks(modules: list[nn.Module]) -> bool:
    """Whether calling any of them does more than its class's `forward`."""
    everywhere = (
        nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    )
    return bool(everywhere) or any(
        m._forward_hooks
        or m._forward_pre_hooks
        or m._backward_hooks
        or m._backward_pre_hooks
        or "forward" in vars(m)
        for m in modules
    )


def trace(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """The operators that one call runs, backward included, as a graph module."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(*tensors)


def is_tracing() -> bool:
    """Whether `trace` is recording this thread's operators."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def compile_graph(graph: Any, tensors: list[Any]) -> Callable[..., Any]:
    """Inductor, the backend of `torch.compile`, without Dynamo's guards or eager fallback."""
    import torch._inductor

    return torch._inductor.compile(graph, tensors)


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def compilations() -> int:
    """How many frames `torch.compile` has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["frames"]["total"] + counters["stats"]["unique_graphs"]


def warn_of_vmap_fallbacks(enabled: bool) -> None:
    functorch: Any = torch._C._functorch
    functorch._set_vmap_fallback_warning_enabled(enabled)


def preload() -> None:
    """Import what would otherwise slow down each worker's first call."""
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


@contextmanager
def profiled(cuda: bool = False, operators: bool = True) -> Iterator[list[Event]]:
    """Fill the list, on exit, with operators, kernels and `[memory]` events, oldest first.

    This reads the raw events: the public profiler takes minutes to build its tree of a large run.
    """
    scope = torch._C._profiler.RecordScope
    profile = torch.autograd.profiler.profile(
        use_device="cuda" if cuda else None, profile_memory=True, use_kineto=True
    )
    config, activities = profile.config(), profile.kineto_activities
    events: list[Event] = []
    torch.autograd._prepare_profiler(config, activities)
    scopes = set() if operators else {scope.USER_SCOPE}
    torch.autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]
    try:
        yield events
    finally:
        if cuda:
            torch.cuda.synchronize()
        raw: Any = torch.autograd._disable_profiler()
    gpu = torch.autograd.DeviceType.CUDA
    for e in raw.events():
        ids = e.correlation_id(), e.linked_correlation_id()
        events.append(
            Event(e.name(), e.start_ns(), e.duration_ns(), e.nbytes(), e.device_type() == gpu, *ids)
        )
    events.sort(key=lambda event: event.start)
