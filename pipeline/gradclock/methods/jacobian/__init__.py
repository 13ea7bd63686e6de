"""Each sample's Jacobian. One pass of the whole batch gives every sample's row, or column."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradclock import devices
from gradclock.methods.base import Method
from gradclock.methods.jacobian.checks import agrees_with_backward, pulled_back
from gradclock.methods.jacobian.ends import Followed, output_at, subject
from gradclock.methods.jacobian.sizing import Sized, Sizes
from gradclock.methods.kernels import PlainKernels
from gradclock.methods.problem import Builder, Call, Problem
from gradclock.methods.snapshot import guarding
from gradclock.methods.state import has_state, refusing_data_assignment
from gradclock.torch_ext import batch
from gradclock.torch_ext.conditions import require

# Fitted on a CPU: a forward direction in backward ones, and the tensor bytes that take as long as
# forward mode needs to get ready for one operator.
_FORWARD_COST, _SET_UP_BYTES = 1.25, 1 << 17
_NOT_LINEAR = (
    "In backward, samples affect each other or gradients do not add up. Remove the hook, or the "
    "custom function, that changes them."
)


def _basis(like: Tensor, start: int, count: int) -> Tensor:
    """Directions `start` and on, each the same for all samples."""
    numbers = math.prod(like.shape[1:])
    basis = like.new_zeros(min(count, numbers - start), len(like), numbers)
    basis.diagonal(start, 0, 2).fill_(1)
    return basis.view(-1, *like.shape)


class _Way(Sized, Method):
    follows_samples = True

    def __init__(self, problem: Problem, kernels: PlainKernels | None = None) -> None:
        super().__init__(problem)
        self.kernels: AbstractContextManager[Any] = kernels or nullcontext()
        self.followed = Followed(problem, self.kernels)

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """A timed case keeps one batch, whose samples have been followed before."""
        point = subject(inputs).detach().requires_grad_()
        if self.problem.dynamic:
            return self.followed(inputs, point), point
        with self.kernels:
            return self.problem.root(output_at, self.problem, inputs, point), point

    def for_capture(self, inputs: Any, targets: Any) -> Call:
        twin = copy.copy(self)
        twin.followed = copy.copy(self.followed)
        twin.followed.captured = True
        return twin

    def notes(self) -> list[str]:
        return self.kernels.notes() if isinstance(self.kernels, PlainKernels) else []


class Loop(_Way):
    """A backward pass for each number of a sample's output."""

    def step(self, inputs: Any) -> int:
        return 1

    def fill(self, rows: Tensor, output: Tensor, point: Tensor, start: int) -> None:
        weights = torch.zeros_like(output)
        weights.select(1, start).fill_(1)
        rows.select(1, 0).copy_(pulled_back(output, point, weights))

    def __call__(self, inputs: Any, targets: Any) -> Tensor:
        step = self.step(inputs)
        output, point = self.forward(inputs)
        flat = output.reshape(len(point), -1)
        result = point.new_empty(*flat.shape, *point.shape[1:])
        for number, rows in enumerate(result.split(step, 1)):
            self.fill(rows, flat, point, number * step)
        if self.problem.dynamic and len(point) > 1:  # a hook, or a custom function's backward
            agrees = agrees_with_backward(self.problem, result, output, point)
            require(agrees, _NOT_LINEAR)
        return result.view(*output.shape, *point.shape[1:])

    def part(self, inputs: Any, targets: Any) -> tuple[Callable[[], Any], int]:
        count = self.sizes(inputs).outputs
        with self.problem.restored():
            output, point = self.forward(batch.cloned(inputs))
        rows = point.new_empty(len(point), min(count, self.step(inputs)), *point.shape[1:])
        flat = output.reshape(len(point), -1)
        return lambda: self.fill(rows, flat, point, 0), math.ceil(count / rows.shape[1])


class Jacrev(Loop):
    """Those passes under `vmap`, as in `torch.func.jacrev`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, PlainKernels(norms=True))

    step = Sized.at_once

    def fill(self, rows: Tensor, output: Tensor, point: Tensor, start: int) -> None:
        mapped = torch.vmap(partial(pulled_back, output, point), out_dims=1, randomness="same")
        rows.copy_(mapped(_basis(output, start, rows.shape[1])))


class Jacfwd(_Way):
    """Forward mode for each number of a sample's input, as in `torch.func.jacfwd`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, PlainKernels(norms=True, fixed_weights=True))

    def columns(self, inputs: Any, start: int, count: int) -> Tensor:
        point = subject(inputs).detach().contiguous()

        def output(point: Tensor) -> Tensor:
            with self.kernels:
                return output_at(self.problem, inputs, point)

        def along(direction: Tensor) -> Tensor:
            return torch.func.jvp(output, (point,), (direction,))[1]

        with torch.no_grad(), refusing_data_assignment():
            return torch.vmap(along, randomness="same")(_basis(point, start, count))

    def __call__(self, inputs: Any, targets: Any) -> Tensor:
        problem, x = self.problem, subject(inputs)
        found, step = self.sizes(inputs), self.at_once(inputs)
        starts = range(0, found.inputs, step)
        may_change = problem.dynamic or (len(starts) > 1 and has_state(problem, inputs))
        state = problem.state() if may_change else None
        result, shape = x.new_empty(len(x), found.outputs, found.inputs), torch.Size()
        for start in starts:  # each pass starts as the first did, and sees the same dropout
            again = problem.dynamic or start != starts[-1]
            with (
                devices.keeping_random_state(devices.holding([x]) if again else ()),
                guarding(state),
            ):
                columns = self.columns(inputs, start, step)
            if state and again:
                state.restore()
            flat = columns.reshape(len(columns), len(x), -1)
            result[..., start : start + step] = flat.permute(1, 2, 0)
            shape = columns.shape[1:]
        if problem.dynamic:
            self._confirm(result, inputs)
        return result.view(*shape, *x.shape[1:])

    def _confirm(self, result: Tensor, inputs: Any) -> None:
        """On some values forward rules differ from autograd's."""
        agrees = agrees_with_backward(self.problem, result, *self.forward(inputs))
        require(agrees, "On this batch forward mode disagrees with autograd. Use method=loop.")

    def part(self, inputs: Any, targets: Any) -> tuple[Callable[[], Any], int]:
        step = self.at_once(inputs)
        return lambda: self.columns(inputs, 0, step), math.ceil(self.sizes(inputs).inputs / step)


class Order(Sized):
    """The methods, by the work that each would have with these shapes."""

    latest: tuple[Sizes | None, list[tuple[str, Builder]]] = None, []

    def __call__(self, inputs: Any) -> list[tuple[str, Builder]]:
        if self.latest[0] is not (found := self.sizes(inputs)):
            self.latest = found, self._ranked(inputs)
        return self.latest[1]

    def _ranked(self, inputs: Any) -> list[tuple[str, Builder]]:
        found, step = self.sizes(inputs), self.at_once(inputs)
        spared = found.outputs - _FORWARD_COST * found.inputs  # in backward passes
        ways: list[tuple[str, Builder, bool]] = [
            ("jacfwd", Jacfwd, spared * found.total > _SET_UP_BYTES * found.operators),
            ("jacrev", Jacrev, found.outputs > 2 and step >= min(found.outputs, 10)),
            ("loop", Loop, True),
        ]
        return [(name, build) for name, build, pays in ways if pays]
