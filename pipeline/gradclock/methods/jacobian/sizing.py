"""How much work and memory a direction takes, and so how many go in a pass."""

import math
from typing import Any, NamedTuple

from gradclock import devices
from gradclock.methods.jacobian.ends import output_at, subject
from gradclock.methods.kernels import PlainKernels
from gradclock.methods.problem import Problem
from gradclock.torch_ext import batch, private


class Sizes(NamedTuple):
    inputs: int  # numbers for each sample
    outputs: int
    largest: int  # bytes of the largest tensor that a forward pass makes
    total: int  # of all of them
    operators: int


class _Sizing(private.OperatorMode):
    largest = total = operators = 0

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        result = op(*args, **kwargs)
        for t in () if op.is_view else batch.tensors(result):
            size = t.numel() * t.element_size()
            self.largest, self.total = max(self.largest, size), self.total + size
            self.operators += 1
        return result


def sizes(problem: Problem, inputs: Any) -> Sizes:
    x = subject(inputs)
    with problem.restored(), _Sizing() as seen, PlainKernels():
        output = output_at(problem, batch.cloned(inputs), x.detach().requires_grad_())
    numbers = math.prod(x.shape[1:]), math.prod(output.shape[1:])
    return Sizes(*numbers, seen.largest, seen.total, seen.operators)


class Sized:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.known = problem, dict[Any, Sizes]()

    def sizes(self, inputs: Any) -> Sizes:
        key = subject(inputs).shape, *(t.shape for t in batch.tensors(inputs))
        if key not in self.known:
            self.known[key] = sizes(self.problem, inputs)
        return self.known[key]

    def at_once(self, inputs: Any) -> int:
        """How many directions a pass takes: what stays in the cache, and fits in memory."""
        found, device = self.sizes(inputs), devices.at(subject(inputs).device)
        most = min(max(found.inputs, found.outputs), device.quick_bytes / max(found.largest, 1))
        if most * found.total > 1 << 26:  # asking takes time
            most = min(most, device.free_bytes() / (4 * found.total))
        return max(1, int(most))
