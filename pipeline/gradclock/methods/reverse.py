"""Reverse mode on the whole batch: the three ways that torch offers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradclock.errors import Unsupported
from gradclock.methods import distributed
from gradclock.methods.base import Method
from gradclock.methods.problem import Call, Gradients, Problem, substituted
from gradclock.torch_ext import batch
from gradclock.torch_ext.graphs import nodes_behind
from gradclock.torch_ext.private import accumulation_hooks, gradient_hooks
from gradclock.torch_ext.samples import few_samples


@contextmanager
def muted(holders: list[Any]) -> Iterator[None]:
    """Empty these dicts of hooks for a while."""
    kept = [(hooks, dict(hooks)) for hooks in holders]
    for hooks in holders:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, held in kept:
            hooks.update(held)


class Backward(Method):
    """`loss.backward()`, which also fills in gradients that nobody asked for.

    Each `.grad` is put back afterwards. This is the reference for every other method.
    """

    has_phases = True

    def __init__(self, problem: Problem) -> None:
        self.problem, self.leaves = problem, problem.leaves()
        loss_fn = problem.work.loss_fn
        theirs = loss_fn.parameters() if isinstance(loss_fn, nn.Module) else ()
        self.parameters = list(dict.fromkeys([*problem.trainable().values(), *theirs]))

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        inputs, targets, wanted = self.leaves(inputs, targets)
        return self.differentiate([self.problem.loss(inputs, targets)], wanted)

    def phases(self, inputs: Any, targets: Any) -> Iterator[str]:
        inputs, targets, wanted = self.leaves(inputs, targets)
        loss = self.problem.loss(inputs, targets)
        yield "forward"
        self.differentiate([loss], wanted)
        yield "backward"

    def differentiate(self, losses: Any, wanted: dict[str, Tensor]) -> Gradients:
        """The gradient of the losses' sum, from one backward pass each."""
        if distributed.ranks() > 1:
            return _unnoticed_by_ddp(losses, wanted)
        kept = [p.grad for p in self.parameters]
        for p, grad in zip(self.parameters, kept, strict=True):
            if grad is not None:
                p.grad = None
        # Such a hook may step an optimizer, and clear the gradient.
        hooks = accumulation_hooks(self.parameters)
        try:
            with muted(hooks) if hooks else nullcontext():
                for loss in losses:
                    if loss.requires_grad:
                        loss.backward()
            return {name: tensor.grad for name, tensor in wanted.items()}
        finally:
            for p, grad in zip(self.parameters, kept, strict=True):
                p.grad = grad


def _unnoticed_by_ddp(losses: Any, wanted: dict[str, Tensor]) -> Gradients:
    """DDP counts the writes to `.grad`, and after one too many it may stop exchanging gradients."""
    total: Gradients = dict.fromkeys(wanted)
    for loss in (loss for loss in losses if loss.requires_grad and wanted):
        refuse_hidden_uses(loss, otherwise=", as backward would disturb DistributedDataParallel")
        found = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
        for name, gradient in zip(wanted, found, strict=True):
            if gradient is not None:
                total[name] = gradient.clone() if total[name] is None else total[name] + gradient
    return total


def few_that_run(problem: Problem, inputs: Any, targets: Any) -> tuple[Any, Any]:
    """A few of the samples, or all where the batch cannot be cut. Their failure is the caller's."""
    with suppress(Exception), problem.restored():
        Backward(problem)(*batch.cloned(few := few_samples(inputs, targets)))
        return few
    with problem.restored():
        Backward(problem)(*batch.cloned((inputs, targets)))
    return inputs, targets


def hand_written(tensor: Tensor) -> set[str]:
    """The names of the `autograd.Function`s in its graph."""
    kinds = set(map(type, nodes_behind(tensor)))
    return {k.__name__.removesuffix("Backward") for k in kinds if issubclass(k, BackwardCFunction)}


def refuse_hidden_uses(loss: Tensor, otherwise: str = ", or use method=backward") -> None:
    """Only `backward` reaches the weights inside a reentrant checkpoint."""
    if "CheckpointFunction" in hand_written(loss):
        raise Unsupported(
            "autograd.grad cannot see into a reentrant checkpoint. Pass "
            f"use_reentrant=False to checkpoint{otherwise}."
        )


class Autograd(Method):
    """`torch.autograd.grad`, which computes only what is asked for."""

    def __init__(self, problem: Problem, create_graph: bool = False) -> None:
        self.problem, self.leaves, self.unused = problem, problem.leaves(), set[str]()
        self.create_graph = create_graph

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        inputs, targets, wanted = self.leaves(inputs, targets)
        return self.of(self.problem.loss(inputs, targets), wanted)

    def of(self, loss: Tensor, wanted: Gradients) -> Gradients:
        gradients = torch.autograd.grad(
            loss, list(wanted.values()), create_graph=self.create_graph, allow_unused=True
        )
        found = dict(zip(wanted, gradients, strict=True))
        if lacking := [n for n, g in found.items() if g is None and n not in self.unused]:
            refuse_hidden_uses(loss)
            self.unused.update(lacking)
        return found

    def for_capture(self, inputs: Any, targets: Any) -> Call:
        return (
            on_aliases(self.problem, lambda *data: Autograd(self.problem)(*data), inputs, targets)
            or self
        )


def _aliased(problem: Problem, function: Call, *data: Any) -> Any:
    aliases = batch.map_tensors(lambda p: p.detach().requires_grad_(), problem.trainable())
    return substituted(problem.model)(aliases, lambda: function(*data))


def holds_weights(problem: Problem, inputs: Any, targets: Any) -> bool:
    """Whether the loss reaches a weight past the model, as from a closure, where no swap shows."""
    weights = set(map(id, problem.trainable().values()))
    loss = _aliased(problem, problem.loss, *batch.cloned((inputs, targets)))
    leaves = (
        node.variable for node in nodes_behind(loss) if node.name().endswith("AccumulateGrad")
    )
    return any(id(leaf) in weights for leaf in leaves)


def on_aliases(problem: Problem, call: Call, inputs: Any, targets: Any) -> Call | None:
    """For a capture. A loss that the caller holds ties each weight to its stream, but no alias."""
    weights = problem.trainable()
    if not weights or gradient_hooks(weights.values()):
        return None
    return None if holds_weights(problem, inputs, targets) else partial(_aliased, problem, call)


class Functional:
    """The loss as a pure function of the tensors to differentiate by, for `torch.func`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.leaves = problem, problem.leaves()
        self.run = substituted(problem.model)
        self.has_buffers = any(True for _ in problem.model.buffers())

    def arguments(self, inputs: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The point, and the buffers: only as arguments may BatchNorm's be updated."""
        point = batch.map_tensors(Tensor.detach, self.leaves(inputs)[1])
        return point, dict(self.problem.model.named_buffers()) if self.has_buffers else {}

    def __call__(self, point: dict, buffers: dict, inputs: Any, targets: Any) -> Tensor:
        point, inputs, targets = self.problem.goal.bind(point, inputs, targets)
        return self.run(point | buffers, lambda: self.problem.loss(inputs, targets))


def func(problem: Problem) -> Call:
    """`torch.func.grad`."""
    loss = Functional(problem)

    @torch.func.grad
    def gradient(point: dict, buffers: dict, rebuild: Any, tensors: list[Tensor]) -> Tensor:
        """Each tensor is an argument once, so that an input that is also a target stays one."""
        return loss(point, buffers, *rebuild(tensors))

    def call(inputs: Any, targets: Any) -> Gradients:
        with torch.no_grad():  # or trainable weights would record a second graph
            point, buffers = loss.arguments(inputs)
            tensors = batch.distinct((inputs, targets))
            rebuild = partial(batch.replaced, (inputs, targets), tensors)
            found = gradient(point, buffers, rebuild, tensors)
            return batch.refill(point, found.values())

    return call
