"""The code of each shipped method, and the wrappers that a method's suffix asks for."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from gradclock.checks import auto
from gradclock.errors import Skipped
from gradclock.methods import hvp, jacobian, peers, reverse
from gradclock.methods.base import Method, as_method
from gradclock.methods.catalogue import MethodSpec
from gradclock.methods.forward_mode import ForwardMode
from gradclock.methods.loop import loop
from gradclock.methods.microbatch import Microbatch
from gradclock.methods.problem import Builder, Call, Problem
from gradclock.methods.torch_compile import TorchCompile
from gradclock.methods.training import Trainer
from gradclock.methods.vmap import vmap
from gradclock.methods.wrappers import Captured, Compiled

CODE: dict[str, Callable[..., Call]] = {
    "backward": reverse.Backward,
    "autograd": reverse.Autograd,
    "func": reverse.func,
    "microbatch": Microbatch,
    "forward_mode": ForwardMode,
    "torch_compile": TorchCompile,
    "loop": loop,
    "vmap": vmap,
    "layerwise": auto.layerwise,
    "ghost": auto.layerwise,
    "auto": auto.auto,
    "opacus_ghost": peers.opacus_ghost,
    "opacus_hooks": peers.opacus,
    "opacus_expanded": peers.opacus,
    "backpack": peers.backpack,
    "double_backward": hvp.DoubleBackward,
    "forward_over_reverse": hvp.ForwardOverReverse,
    "reverse_over_forward": hvp.ReverseOverForward,
    "repeated": hvp.Repeated,
    "jacrev": jacobian.Jacrev,
    "jacfwd": jacobian.Jacfwd,
    "dataloader": Trainer,
    "resident": Trainer,
}
_FOR_ONE_QUANTITY: dict[tuple[str, str], Callable[..., Call]] = {
    ("loop", "jacobian"): jacobian.Loop,
    ("auto", "jacobian"): auto.by_shape,
    ("auto", "hvp"): auto.best_product,
}


def require_library(method: MethodSpec) -> None:
    """Raise `Skipped` if the method needs a library that is not installed."""
    if method.requires and find_spec(method.requires) is None:
        raise Skipped(f"{method.requires} is not installed. See docs/per-sample.md for the extra.")


def with_options(code: Callable[..., Call], method: MethodSpec) -> Builder:
    return partial(code, **method.options) if method.options else code


def shipped(method: MethodSpec, quantity: str) -> Builder:
    """What builds a shipped method, without its wrappers."""
    require_library(method)
    code = _FOR_ONE_QUANTITY.get((method.shipped, quantity), CODE[method.shipped])
    return with_options(code, method)


def wrap(method: MethodSpec, problem: Problem, inner: Call, reuse_buffers: bool = False) -> Method:
    """Compile or capture the method, if its description says so."""
    call = as_method(inner)
    if method.compile:
        call = Compiled(problem, call)
    if method.graph:
        call = Captured(problem, call, reuse_buffers)
    return call
