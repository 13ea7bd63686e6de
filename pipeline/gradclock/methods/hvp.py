"""Hessian-vector products: the three ways to put two derivatives together."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradclock.errors import Unsupported, summary
from gradclock.methods.base import Method
from gradclock.methods.kernels import PlainKernels, differentiates
from gradclock.methods.problem import Call, Gradients, Problem, substituted
from gradclock.methods.repeats import Snapshot
from gradclock.methods.reverse import (
    Autograd,
    Functional,
    hand_written,
    holds_weights,
    muted,
    on_aliases,
)
from gradclock.torch_ext import batch, private

_DIFFERENTIATES = "the loss differentiates"


def _filled(weights: Gradients, vector: Gradients, found: Any) -> Gradients:
    """Each a tensor of its own, which the caller may change."""
    result, seen = {}, set(map(Tensor.data_ptr, vector.values()))
    for (name, p), t in zip(weights.items(), found, strict=True):
        if t is None or not t.data_ptr():  # torch has zeros that hold no memory
            t = torch.zeros_like(p)
        elif t.data_ptr() in seen or not batch.is_writable(t):  # a sum passes its gradient on
            t = t.clone()
        result[name] = t
        seen.add(t.data_ptr())
    return result


@contextmanager
def twice_differentiable() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("derivative for .* not implemented|differentiate twice", str(error)):
            raise
        raise Unsupported(
            f"Torch has no second derivative for this model ({summary(error, 150)}). Write that "
            "part in other operators."
        ) from None


class _Product(Method):
    def __init__(self, problem: Problem, kernels: PlainKernels) -> None:
        self.problem, self.kernels = problem, kernels

    def product(self, weights: Gradients, vector: Gradients, inputs: Any, targets: Any) -> Any:
        """A tensor or None for each weight."""
        raise NotImplementedError

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        weights, [vector] = self.problem.trainable(), self.problem.arguments()
        with muted(private.gradient_hooks(weights.values())):  # or each would run twice
            return _filled(weights, vector, self.product(weights, vector, inputs, targets))

    def noted(self, loss: Tensor) -> Tensor:
        """A hand-written backward that only this batch reaches sets off a new check."""
        if self.problem.dynamic:
            self.problem.cache.update(dict.fromkeys(("function", n) for n in hand_written(loss)))
        return loss

    def require_swappable(self) -> None:
        with self.problem.restored():
            if holds_weights(self.problem, *self.problem.data):
                raise Unsupported(
                    "The loss holds weights of its own, as for weight decay, which forward mode "
                    "cannot reach. Have it call model.parameters(), or use method=double_backward."
                )

    def notes(self) -> list[str]:
        return self.kernels.notes()


class DoubleBackward(_Product):
    """Backward through the gradient. With `reuse`, as in a function, a repeat skips to that."""

    def __init__(self, problem: Problem, reuse: bool | None = None) -> None:
        inside = _DIFFERENTIATES in problem.cache or differentiates(problem, *problem.data)
        super().__init__(problem, PlainKernels(norms=inside))
        self.reuse = problem.dynamic if reuse is None else reuse
        self.snapshot: Snapshot | None = None
        self.gradients: Gradients | None = None  # with their graph
        self.loss: Tensor | None = None

    def _forward(self, inputs: Any, targets: Any) -> Tensor:
        self.kernels.saw_derivatives = False
        with self.kernels:
            loss = self.problem.loss(inputs, targets)
        if self.kernels.saw_derivatives:  # if that is new, the method is built and checked again
            self.problem.cache[_DIFFERENTIATES] = None
        return self.noted(loss)

    def _gradients(self, loss: Tensor) -> Gradients:
        with self.kernels:
            return Autograd(self.problem, create_graph=True).of(loss, self.problem.trainable())

    def _kept(self, inputs: Any, targets: Any) -> Gradients:
        """Only from the second call alike, so that one product a step holds no graph."""
        snapshot, kept, before = self.snapshot, self.gradients, self.loss
        if snapshot is None or not snapshot.holds(inputs, targets):
            self.snapshot = self.gradients = snapshot = kept = before = None
            snapshot = Snapshot(self.problem, inputs, targets)
        elif kept is not None and snapshot.watch.sees_all:
            return kept
        snapshot.open()
        loss = self._forward(inputs, targets)  # its value shows a change that no watch can see
        repeats = before is not None and torch.equal(loss, before)
        gradients = kept if repeats and kept is not None else self._gradients(loss)
        snapshot.close()
        self.snapshot, self.loss = snapshot, loss.detach()
        self.gradients = gradients if repeats and snapshot.usable else None
        return gradients

    def product(self, weights: Gradients, vector: Gradients, inputs: Any, targets: Any) -> Any:
        if self.reuse and not private.is_tracing():
            gradients = self._kept(inputs, targets)
        else:
            gradients = self._gradients(self._forward(inputs, targets))
        curved = {n: g for n, g in gradients.items() if g is not None and g.requires_grad}
        if not curved:
            return [None] * len(weights)
        with twice_differentiable(), self.kernels:
            return torch.autograd.grad(
                list(curved.values()),
                list(weights.values()),
                [vector[name] for name in curved],
                retain_graph=gradients is self.gradients,
                allow_unused=True,
            )

    def for_capture(self, inputs: Any, targets: Any) -> Call:
        afresh = DoubleBackward(self.problem, reuse=False)
        return on_aliases(self.problem, afresh, inputs, targets) or afresh


class Repeated(DoubleBackward):
    """What a further product costs, as in conjugate gradients."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, reuse=True)

    def notes(self) -> list[str]:
        self(*self.problem.data), self(*self.problem.data)
        if self.gradients is None:
            said = "Nothing could be reused: each pass is random, or changes the model."
        else:
            said = (
                "A further product on the same batch and weights. Its memory leaves out the graph."
            )
        return [said, *super().notes()]


def _duals(point: Gradients, vector: Gradients) -> Gradients:
    return {name: forward_ad.make_dual(p, vector[name]) for name, p in point.items()}


def _tangent(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else forward_ad.unpack_dual(tensor).tangent


class ForwardOverReverse(_Product):
    """How the gradient moves along the vector."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, PlainKernels(norms=True, tangents=True))
        self.require_swappable()
        self.run = substituted(problem.model)

    def product(self, weights: Gradients, vector: Gradients, inputs: Any, targets: Any) -> Any:
        leaves = {name: p.detach().requires_grad_() for name, p in weights.items()}

        def gradient() -> Any:
            loss = self.noted(self.problem.loss(inputs, targets))
            # Only with a graph do some operators take the backward that forward mode can follow.
            return torch.autograd.grad(
                loss, list(leaves.values()), create_graph=True, allow_unused=True
            )

        with forward_ad.dual_level():
            duals = _duals(leaves, vector)
            with self.kernels:
                found = self.run(duals, gradient)
            return batch.map_tensors(Tensor.detach, list(map(_tangent, found)))


class ReverseOverForward(_Product):
    """The gradient of the loss's slope along the vector."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, PlainKernels(norms=True, tangents=True))
        self.require_swappable()
        self.loss = Functional(problem)

    def product(self, weights: Gradients, vector: Gradients, inputs: Any, targets: Any) -> Any:
        @torch.func.grad  # outside it, softmax's tangent overwrites what backward needs
        def gradient(point: Gradients, buffers: Gradients, *data: Any) -> Tensor:
            with forward_ad.dual_level():
                duals = _duals(point, vector)
                with self.kernels:
                    loss = self.noted(self.loss(duals, buffers, *data))
                slope = _tangent(loss)
                return torch.zeros_like(loss) if slope is None else slope

        with torch.no_grad():
            return gradient(*self.loss.arguments(inputs), inputs, targets).values()
