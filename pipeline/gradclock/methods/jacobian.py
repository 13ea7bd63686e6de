"""Each sample's Jacobian. One pass of the whole batch gives every sample's row, or column."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradclock import devices, torch_private
from gradclock.errors import Unsupported
from gradclock.methods.base import Method
from gradclock.methods.kernels import PlainKernels
from gradclock.methods.problem import Builder, Problem
from gradclock.methods.state import State, has_state
from gradclock.workloads import batch

MIXED = "makes samples affect each other, so that no sample has a Jacobian of its own"
# Fitted on a CPU: a forward direction in backward ones, and the tensor bytes that take as long as
# forward mode needs to get ready for one operator.
_FORWARD_COST, _SET_UP_BYTES = 1.25, 1 << 17


def subject(inputs: Any) -> Tensor:
    """The input to differentiate by."""
    found = batch.tensors(inputs)
    chosen = batch.distinct([found[i] for i in batch.differentiable(inputs)])
    if len(chosen) != 1 or not chosen[0].dim() or chosen[0].is_complex():
        shapes = ", ".join(str(tuple(t.shape)) for t in chosen) or "none"
        raise Unsupported(
            f"A Jacobian is by one real input with a row for each sample. The batch has: {shapes}. "
            "Of several, call requires_grad_() on the one that you want. For token ids, pass their "
            "embeddings."
        )
    return chosen[0]


def rows_of(output: Any, size: int | None) -> Tensor:
    """The output to differentiate: its one tensor of floats, or its `logits`."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    found = [t for t in batch.distinct(output) if t.is_floating_point()]
    found = [t for t in found if t.dim()] or found
    if len(found) != 1:
        raise Unsupported(
            f"The model returns {len(found)} tensors of floats, and a Jacobian is of one. Wrap it "
            "in a module that returns the one that you want."
        )
    if 0 in found[0].shape[1:]:
        raise Unsupported(f"The output has shape {tuple(found[0].shape)}, which holds no number.")
    if size is None or found[0].shape[:1] == (size,):
        return found[0]
    if size == 1:  # the model squeezes
        return found[0][None]
    raise Unsupported(
        f"The output has shape {tuple(found[0].shape)}, not a row for each of the {size} samples. "
        "Put the batch first in the input and in the output."
    )


def output_at(problem: Problem, inputs: Any, point: Tensor) -> Tensor:
    """With `point` for the subject. The model gets a copy, which it may change."""
    return rows_of(
        problem.forward(batch.replaced(inputs, [subject(inputs)], [point.clone()])), len(point)
    )


def pulled_back(output: Tensor, point: Tensor, weights: Tensor) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(point)
    return torch.autograd.grad(output, point, weights, retain_graph=True, materialize_grads=True)[0]


def scattered(like: Tensor) -> Tensor:
    """Weights of no pattern, the same on each call."""
    return (
        torch.arange(like.numel(), device=like.device)
        .float()
        .mul(2.4)
        .cos()
        .view(like.shape)
        .to(like.dtype)
    )


def mixes(output: Tensor, point: Tensor) -> bool:
    """Whether a sample's output depends on another's input. Two numbers differ in some bit."""
    places = torch.arange(len(point), device=point.device)
    for bit, on in product(range((len(point) - 1).bit_length()), (0, 1)):
        chosen = places >> bit & 1 == on
        weights = scattered(output) * chosen.view(-1, *[1] * (output.dim() - 1))
        found = pulled_back(output, point, weights).reshape(len(point), -1)
        if found[~chosen].nan_to_num(0, 0, 0).any():
            return True
    return False


def _agrees(problem: Problem, result: Tensor, output: Tensor, point: Tensor) -> Tensor:
    """One backward pass, with other weights for each sample, tests a whole result."""
    weights, size = scattered(output), len(point)
    expected = pulled_back(output, point, weights).reshape(size, -1)
    rows = result.reshape(size, weights[0].numel(), -1)
    found = (weights.reshape(size, 1, -1).to(rows.dtype) @ rows)[:, 0]
    rounding = torch.finfo(problem.autocast_dtype if problem.autocast else output.dtype).eps
    norms = rows.flatten(1).norm(dim=1).nan_to_num(0, 0, 0)
    allowed = max(1e-4, 8 * rounding) * (norms + norms.max() / 10)
    return (((found - expected).norm(dim=1) <= allowed) | ~expected.isfinite().all(1)).all()


def _require(condition: Tensor, message: str) -> None:
    if torch_private.is_tracing():
        torch_private.require_later(condition, message)
    elif not condition:
        raise Unsupported(message)


class Sizes(NamedTuple):
    inputs: int  # numbers for each sample
    outputs: int
    largest: int  # bytes of the largest tensor that a forward pass makes
    total: int  # of all of them
    operators: int


class _Sizing(torch_private.OperatorMode):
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


class _Sized:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.known = problem, dict[Any, Sizes]()

    def sizes(self, inputs: Any) -> Sizes:
        if (
            key := (subject(inputs).shape, *(t.shape for t in batch.tensors(inputs)))
        ) not in self.known:
            self.known[key] = sizes(self.problem, inputs)
        return self.known[key]

    def at_once(self, inputs: Any) -> int:
        """How many directions a pass takes: what stays in the cache, and fits in memory."""
        found, device = self.sizes(inputs), devices.at(subject(inputs).device)
        most = min(max(found.inputs, found.outputs), device.quick_bytes / max(found.largest, 1))
        if most * found.total > 1 << 26:  # asking takes time
            most = min(most, device.free_bytes() / (4 * found.total))
        return max(1, int(most))


def _basis(like: Tensor, start: int, count: int) -> Tensor:
    """Directions `start` and on, each the same for all samples."""
    numbers = math.prod(like.shape[1:])
    basis = like.new_zeros(min(count, numbers - start), len(like), numbers)
    basis.diagonal(start, 0, 2).fill_(1)
    return basis.view(-1, *like.shape)


class Loop(_Sized, Method):
    """A backward pass for each number of a sample's output."""

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        point = subject(inputs).detach().requires_grad_()
        return self.problem.root(output_at, self.problem, inputs, point), point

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
        if self.problem.varying and len(point) > 1:  # a branch may mix them on this batch alone
            agrees = _agrees(self.problem, result, output, point)
            if torch_private.is_tracing() or (not agrees and mixes(output, point)):
                _require(agrees, f"On this batch the model {MIXED}.")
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
        super().__init__(problem)
        self.kernels = PlainKernels(norms=True)

    step = _Sized.at_once

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        with self.kernels:
            return super().forward(inputs)

    def fill(self, rows: Tensor, output: Tensor, point: Tensor, start: int) -> None:
        mapped = torch.vmap(partial(pulled_back, output, point), out_dims=1, randomness="same")
        rows.copy_(mapped(_basis(output, start, rows.shape[1])))

    def notes(self) -> list[str]:
        return self.kernels.notes()


class Jacfwd(_Sized, Method):
    """Forward mode for each number of a sample's input, as in `torch.func.jacfwd`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.kernels = PlainKernels(norms=True, fixed_weights=True)

    def columns(self, inputs: Any, start: int, count: int) -> Tensor:
        point = subject(inputs).detach().contiguous()

        def output(point: Tensor) -> Tensor:
            with self.kernels:
                return output_at(self.problem, inputs, point)

        def along(direction: Tensor) -> Tensor:
            return torch.func.jvp(output, (point,), (direction,))[1]

        with torch.no_grad():
            return torch.vmap(along, randomness="same")(_basis(point, start, count))

    def __call__(self, inputs: Any, targets: Any) -> Tensor:
        problem, x, found, step = (
            self.problem,
            subject(inputs),
            self.sizes(inputs),
            self.at_once(inputs),
        )
        starts = range(0, found.inputs, step)
        repeats = len(starts) > 1 or problem.varying
        state = State(problem) if repeats and has_state(problem, inputs) else None
        result, shape = x.new_empty(len(x), found.outputs, found.inputs), torch.Size()
        for start in starts:  # each pass starts as the first did, and sees the same dropout
            again = problem.varying or start != starts[-1]
            with devices.keeping_random_state(devices.holding([x]) if again else ()):
                columns = self.columns(inputs, start, step)
            if state and again:
                state.restore()
            result[..., start : start + step] = columns.reshape(len(columns), len(x), -1).permute(
                1, 2, 0
            )
            shape = columns.shape[1:]
        if problem.varying:
            self._confirm(result, inputs)
        return result.view(*shape, *x.shape[1:])

    def _confirm(self, result: Tensor, inputs: Any) -> None:
        """On some values forward rules differ from autograd's."""
        point = subject(inputs).detach().requires_grad_()
        with self.kernels:
            output = output_at(self.problem, inputs, point)
        agrees = _agrees(self.problem, result, output, point)
        _require(agrees, "On this batch forward mode disagrees with autograd. Use method=loop.")

    def part(self, inputs: Any, targets: Any) -> tuple[Callable[[], Any], int]:
        step = self.at_once(inputs)
        return lambda: self.columns(inputs, 0, step), math.ceil(self.sizes(inputs).inputs / step)

    def notes(self) -> list[str]:
        return self.kernels.notes()


class Order(_Sized):
    """The methods, by the work that each would have with these shapes."""

    def __call__(self, inputs: Any) -> list[tuple[str, Builder]]:
        found, step = self.sizes(inputs), self.at_once(inputs)
        spared = found.outputs - _FORWARD_COST * found.inputs  # in backward passes
        ways: list[tuple[str, Builder, bool]] = [
            ("jacfwd", Jacfwd, spared * found.total > _SET_UP_BYTES * found.operators),
            ("jacrev", Jacrev, found.outputs > 2 and step >= min(found.outputs, 10)),
            ("loop", Loop, True),
        ]
        return [(name, build) for name, build, pays in ways if pays]
