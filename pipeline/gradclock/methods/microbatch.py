"""Gradient accumulation: the batch in parts, one backward pass each."""

from typing import Any

from gradclock.methods.independence import refuse_batch_norm
from gradclock.methods.problem import Call, Gradients, Problem
from gradclock.methods.reverse import Backward
from gradclock.methods.weighting import is_mean, parts_of


def microbatch(problem: Problem, parts: int = 4) -> Call:
    refuse_batch_norm(problem.model)
    backward = Backward(problem)

    def call(inputs: Any, targets: Any) -> Gradients:
        mean = is_mean(problem, (inputs, targets), parts, "Use a summed loss, or backward.")
        inputs, targets, wanted = backward.leaves(inputs, targets)
        losses = (
            problem.loss(*part) * share if mean else problem.loss(*part)
            for part, share in parts_of((inputs, targets), parts)
        )
        return backward.differentiate(losses, wanted)

    return call
