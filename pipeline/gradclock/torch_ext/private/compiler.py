"""Tracing, Inductor and Dynamo."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradclock.torch_ext.private.versions import serves


@serves("Checking a script")
def compile_for_checking() -> None:
    """Have compiled code draw as torch does, and cache its graphs apart from the timed ones."""
    from torch._inductor import config

    config.fallback_random = True
    torch.compiler.config.cache_key_tag += "check"


@serves("Compiling")
def trace(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """The operators that one call runs, backward included, as a graph module."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(*tensors)


@serves("The layerwise method")
def is_tracing() -> bool:
    """Whether `trace` is recording this thread's operators."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


@serves("Compiling")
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


@serves("Compiling")
def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


@serves("Counting compilations")
def compilations() -> int:
    """How many frames `torch.compile` has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["frames"]["total"] + counters["stats"]["unique_graphs"]


@serves("Following a script")
def on_compiling(listener: Callable[[bool], None]) -> None:
    """From now on, tell it as each compilation starts and ends. A reset would drop a callback."""
    handler: Any = torch._dynamo.callback_handler

    def tell(is_compiling: bool, plain: Callable[..., None], *args: Any) -> None:
        listener(is_compiling)
        plain(*args)

    handler.run_start_callbacks = partial(tell, True, handler.run_start_callbacks)
    handler.run_end_callbacks = partial(tell, False, handler.run_end_callbacks)


@serves("The torch_compile method")
def make_room_to_compile() -> None:
    """Allow each function another eight versions, before it would quietly run eagerly."""
    config: Any = torch._dynamo.config
    config.recompile_limit += 8
    config.accumulated_recompile_limit += 8


@serves("Counting graph breaks")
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


def preload() -> None:
    """Import what would otherwise slow down each worker's first call."""
    with suppress(ImportError):
        import torch._dynamo  # noqa: F401
