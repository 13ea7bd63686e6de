"""Finding the code of a method, which may be in a user's file or in the workload."""

from functools import partial
from typing import Any

from gradclock.checks import builders
from gradclock.errors import Unsupported
from gradclock.methods.catalogue import MethodSpec
from gradclock.methods.problem import Builder, Call, Problem
from gradclock.runner.cases import Target
from gradclock.runner.factories.importing import find_factory


def builder(method: MethodSpec, quantity: str) -> Builder:
    """What builds any method, without its wrappers."""
    if method.is_own:
        return partial(_own, method.base)
    if not (name := method.targets.get(quantity, method.target)):
        return builders.shipped(method, quantity)
    builders.require_library(method)
    location, _, attribute = name.rpartition(":")
    return builders.with_options(find_factory(Target(method.name, location, attribute)), method)


def _own(name: str, problem: Problem) -> Call:
    if name not in problem.work.methods:
        raise Unsupported(f"This workload has no method {name!r}. Add it to Workload(methods=).")
    function, model = problem.work.methods[name], problem.model

    def call(inputs: Any, targets: Any) -> Any:
        return problem.cast(function, model, inputs, targets, *problem.arguments())

    return call
