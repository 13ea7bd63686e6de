"""The methods that verify themselves, even in a timed case: they choose among several ways."""

from gradclock.checks.verified import VerifiedMethod
from gradclock.methods import hvp, jacobian
from gradclock.methods.layerwise.engine import variants
from gradclock.methods.loop import loop
from gradclock.methods.problem import Problem
from gradclock.methods.vmap import vmap


def layerwise(problem: Problem, ghost: bool = False) -> VerifiedMethod:
    return VerifiedMethod(problem, lambda: variants(problem, ghost))


def best_product(problem: Problem) -> VerifiedMethod:
    """`auto` for a Hessian-vector product. Only this way can reuse a pass."""
    return VerifiedMethod(problem, lambda: [("double_backward", hvp.DoubleBackward)])


def by_shape(problem: Problem) -> VerifiedMethod:
    """`auto` for a Jacobian."""
    order = jacobian.Order(problem)
    return VerifiedMethod(problem, lambda: order(problem.work.inputs), order)


def auto(problem: Problem) -> VerifiedMethod:
    ghost = problem.per_sample.norms_suffice
    return VerifiedMethod(
        problem, lambda: [*variants(problem, ghost), ("vmap", vmap), ("loop", loop)]
    )
