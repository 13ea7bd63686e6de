"""Gradient accumulation: the batch in parts, one backward pass each."""

from typing import Any

from gradclock.methods.base import Method
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.reverse import Backward
from gradclock.methods.weighting import is_mean, parts_of
from gradclock.torch_ext.samples import refuse_batch_norm


class Microbatch(Method):
    cuts_batch = True

    def __init__(self, problem: Problem, parts: int = 4) -> None:
        refuse_batch_norm(problem.model)
        self.problem, self.parts, self.backward = problem, parts, Backward(problem)
        # Such an embedding's gradient depends on which tokens repeat in the batch.
        tables = (getattr(m, "scale_grad_by_freq", False) for m in problem.model.modules())
        self.verified_once = not any(tables)

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        problem, parts = self.problem, self.parts
        mean = is_mean(problem, (inputs, targets), parts, "Use a summed loss, or backward.")
        inputs, targets, wanted = self.backward.leaves(inputs, targets)
        losses = (
            problem.loss(*part) * share if mean else problem.loss(*part)
            for part, share in parts_of((inputs, targets), parts)
        )
        return self.backward.differentiate(losses, wanted)


microbatch = Microbatch  # the name that released method files use
