"""The methods as functions for a training loop: the same code that the studies time."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from gradclock.config import catalogue, values
from gradclock.errors import BadInput, Skipped, Unsupported
from gradclock.methods.assembly import builder, wrap
from gradclock.methods.problem import Call, Problem, Watch
from gradclock.methods.verified import Verified
from gradclock.workloads.contract import Workload

LossFn = Callable[[Any, Any], Any] | None


def _on_an_alias(build: Callable[[Problem], Call], problem: Problem) -> Call:
    """Other libraries leave hooks on a model, so they get a copy that shares its weights."""
    shared: dict[int, Any] = {id(b): b for b in problem.model.buffers()}
    shared |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in problem.model.parameters()}
    work = replace(problem.work, model=copy.deepcopy(problem.model, shared))
    return build(replace(problem, work=work))


class GradientFunction:
    """Call it with `(inputs, targets)`. It follows the weights, and leaves `.grad` alone."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFn, quantity: str, method: str, reuse_buffers: bool
    ) -> None:
        if not isinstance(model, nn.Module):
            raise BadInput(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
        known = {
            n: m for n, m in catalogue.methods().items() if quantity in m.quantities and m.target
        }
        self._method = known[values.choice(known)("method", method)]
        self._problem = Problem(Workload(model, None, None, loss_fn), quantity)
        self._watch, self._reuse_buffers = Watch(model), reuse_buffers
        self._inner: Call | None = None

    @property
    def method(self) -> str:
        """The method in use. `auto` chooses on its first call."""
        return (
            getattr(self._inner, "method", "auto")
            if self._method.name == "auto"
            else self._method.name
        )

    @property
    def refusals(self) -> dict[str, str]:
        """Why `auto` passed over each faster method."""
        return dict(getattr(self._inner, "refusals", {}))

    def _build(self, inputs: Any, targets: Any) -> None:
        problem, build = self._problem, builder(self._method)
        problem.work.inputs, problem.work.targets = inputs, targets
        if problem.quantity.startswith("per_sample") and not self._method.checks_itself:
            if self._method.requires:
                build = partial(_on_an_alias, build)
            self._inner = Verified(problem, lambda: [(self._method.name, build)])
        else:
            self._inner = build(problem)
        self._call = wrap(self._method, problem, self._inner, self._reuse_buffers)

    def __call__(self, inputs: Any, targets: Any = None) -> Any:
        try:
            with torch.enable_grad():
                if not isinstance(self._inner, Verified) and (
                    self._watch.changed() or not self._inner
                ):
                    self._build(inputs, targets)
                return self._call(inputs, targets)
        except Skipped as error:
            raise Unsupported(str(error)) from None


def per_sample(
    model: nn.Module, loss_fn: LossFn, method: str = "auto", reuse_buffers: bool = False
) -> GradientFunction:
    """Returns `f(inputs, targets) -> {parameter name: Tensor[B, *shape]}`.

    Row i is the gradient of the loss on a batch that holds sample i alone. A result stays valid
    while it is held; `reuse_buffers` waives that, and spares a CUDA graph its copy out.
    """
    return GradientFunction(model, loss_fn, "per_sample", method, reuse_buffers)


def per_sample_norm(
    model: nn.Module, loss_fn: LossFn, method: str = "auto", reuse_buffers: bool = False
) -> GradientFunction:
    """Returns `f(inputs, targets) -> Tensor[B]`: L2 norms over all trainable weights."""
    return GradientFunction(model, loss_fn, "per_sample_norm", method, reuse_buffers)


def gradient(
    model: nn.Module, loss_fn: LossFn, method: str = "autograd", reuse_buffers: bool = False
) -> GradientFunction:
    """Returns `f(inputs, targets) -> {parameter name: the batch's gradient}`."""
    return GradientFunction(model, loss_fn, "gradient", method, reuse_buffers)


def input_gradient(
    model: nn.Module, loss_fn: LossFn, method: str = "autograd", reuse_buffers: bool = False
) -> GradientFunction:
    """Returns `f(inputs, targets) -> {"input 0": its gradient, ...}`."""
    return GradientFunction(model, loss_fn, "input_gradient", method, reuse_buffers)
