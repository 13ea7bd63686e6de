"""From a method's description to its callable."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from gradclock.core.cases import MethodSpec, Source
from gradclock.errors import Skipped, Unsupported
from gradclock.methods.base import Method, as_method
from gradclock.methods.problem import Call, Problem
from gradclock.methods.wrappers import Captured, Compiled
from gradclock.workloads.importing import find_factory


def builder(method: MethodSpec, quantity: str = "") -> Callable[[Problem], Call]:
    """The method without its wrappers."""
    if method.requires and find_spec(method.requires) is None:
        raise Skipped(f"{method.requires} is not installed. See docs/per-sample.md for the extra.")
    if not method.target:
        return partial(_own, method.base)
    name = method.targets.get(quantity, method.target)
    location, _, attribute = name.rpartition(":")
    in_file = location.endswith(".py")
    target = (
        find_factory(Source(method.name, location, attribute)) if in_file else resolve_name(name)
    )
    return partial(target, **method.options) if method.options else target


def _own(name: str, problem: Problem) -> Call:
    if name not in problem.work.methods:
        raise Unsupported(f"This workload has no method {name!r}. Add it to Workload(methods=).")
    function, model = problem.work.methods[name], problem.model

    def call(inputs: Any, targets: Any) -> Any:
        return problem.cast(function, model, inputs, targets, *problem.arguments())

    return call


def wrap(method: MethodSpec, problem: Problem, inner: Call, reuse_buffers: bool = False) -> Method:
    call = as_method(inner)
    if method.compile:
        call = Compiled(problem, call)
    if method.graph:
        call = Captured(problem, call, reuse_buffers)
    return call
