"""Gradient accumulation: the batch in parts, one backward pass each."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.independence import refuse_batch_norm, size_of
from gradclock.methods.problem import Call, Gradients, Problem
from gradclock.methods.reverse import Backward
from gradclock.workloads import batch
from gradclock.workloads.randomness import Frozen, undisturbed


def microbatch(problem: Problem, parts: int = 4) -> Call:
    refuse_batch_norm(problem.model)
    backward = Backward(problem)

    def losses(inputs: Any, targets: Any, mean: bool) -> Iterator[Tensor]:
        size = size_of(inputs, targets)
        count = min(parts, size)
        for part in range(count):
            start, stop = part * size // count, (part + 1) * size // count
            loss = problem.loss(*batch.take((inputs, targets), slice(start, stop), size))
            yield loss * ((stop - start) / size) if mean else loss

    mean = _is_mean(problem, losses)

    def call(inputs: Any, targets: Any) -> Gradients:
        inputs, wanted = backward.leaves(inputs)
        return backward.differentiate(losses(inputs, targets, mean), wanted)

    return call


def _is_mean(problem: Problem, losses: Callable[[Any, Any, bool], Iterator[Tensor]]) -> bool:
    """Whether the loss is a mean over the samples rather than a sum."""
    example = problem.work.inputs, problem.work.targets
    with undisturbed(problem.model), Frozen():
        whole = problem.loss(*example).detach()
        as_sum, as_mean = (sum(x.item() for x in losses(*example, mean)) for mean in (False, True))
    off_sum, off_mean = abs(as_sum - whole.item()), abs(as_mean - whole.item())
    rounding = 2e-2 if problem.autocast else max(1e-4, 4 * torch.finfo(whole.dtype).eps)
    if not min(off_sum, off_mean) <= rounding * abs(whole.item()):
        raise Unsupported(
            "The loss is neither the mean nor the sum of the parts' losses: it weights samples "
            "unequally (class weights, padding) or couples them. Use a summed loss, or backward."
        )
    return off_mean < off_sum
