"""Other libraries' per-sample gradients, each driven as its own documentation advises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.loop import norms
from gradclock.methods.problem import Call, Problem
from gradclock.workloads import batch
from gradclock.workloads.contract import call_model
from gradclock.workloads.randomness import Frozen, undisturbed


def _reduction(problem: Problem) -> str:
    """ "mean" or "sum", which both libraries must be told."""
    inputs, targets = problem.work.inputs, problem.work.targets
    size = batch.batch_size(inputs, targets)
    with undisturbed(problem.model), Frozen(), torch.no_grad():
        whole = problem.loss(inputs, targets).item()
        alone = (batch.take((inputs, targets), slice(i, i + 1), size) for i in range(size))
        total = sum(problem.loss(*sample).item() for sample in alone)
    for name, value in (("mean", total / size), ("sum", total)):
        if abs(value - whole) <= (2e-2 if problem.autocast else 1e-4) * abs(whole):
            return name
    raise Unsupported("The loss weights samples unequally, which this library cannot. Use vmap.")


def _collect(problem: Problem, attribute: str) -> Callable[[], Any]:
    parameters = problem.trainable()

    def collect() -> Any:
        found = {name: getattr(p, attribute, None) for name, p in parameters.items()}
        for p in parameters.values():
            p.grad = None
            setattr(p, attribute, None)
        if problem.quantity == "per_sample_norm":
            return norms(g for g in found.values() if g is not None)
        return found

    return collect


def opacus(problem: Problem, mode: str = "hooks") -> Call:
    from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights

    if not problem.model.training:
        raise Unsupported("Opacus collects gradients only in train mode. Use method=layerwise.")
    kind = GradSampleModule if mode == "hooks" else GradSampleModuleExpandedWeights
    wrapped = kind(problem.model, loss_reduction=_reduction(problem))
    collect = _collect(problem, "grad_sample")

    def call(inputs: Any, targets: Any) -> Any:
        problem.loss_from(problem.cast(call_model, wrapped, inputs), targets).backward()
        return collect()

    return call


def backpack(problem: Problem) -> Call:
    import backpack as library

    mean = _reduction(problem) == "mean"
    library.extend(problem.model)
    collect = _collect(problem, "grad_batch")

    def call(inputs: Any, targets: Any) -> Any:
        loss: Tensor = problem.loss(inputs, targets)
        with library.backpack(library.extensions.BatchGrad()):
            (loss * batch.batch_size(inputs, targets) if mean else loss).backward()
        found = collect()
        if isinstance(found, dict) and (lacking := [n for n, g in found.items() if g is None]):
            raise Unsupported(f"BackPACK gave no gradient for {lacking[0]}. Use method=layerwise.")
        return found

    return call
