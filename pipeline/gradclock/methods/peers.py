"""Other libraries' per-sample gradients, each at the settings that suit it best."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.losses import SummedLoss
from gradclock.methods.loop import norms
from gradclock.methods.problem import Builder, Call, Gradients, Problem
from gradclock.methods.weighting import is_mean
from gradclock.workloads import batch
from gradclock.workloads.contract import call_model


def _alias(problem: Problem) -> Problem:
    tensors = [*problem.watch().start().tensors, *problem.model.buffers()]
    shared: dict[int, Any] = {id(tensor): tensor for tensor in tensors}
    shared |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in problem.model.parameters()}
    return replace(problem, work=replace(problem.work, model=copy.deepcopy(problem.model, shared)))


def on_an_alias(build: Builder, problem: Problem) -> Call:
    """These libraries leave hooks on a model, so they get a copy that shares its tensors."""
    peer, tried = build(_alias(problem)), False

    def call(inputs: Any, targets: Any) -> Any:
        nonlocal tried
        if not tried:
            with problem.restored():
                problem.loss(*batch.cloned((inputs, targets)))  # it may fill a cache
                watch = problem.watch().start()
                problem.loss(*batch.cloned((inputs, targets)))
                if any(change.is_state for change in watch.changes()):
                    raise Unsupported(
                        "The model's forward changes its own attributes, and this library runs "
                        "on a copy. Use method=layerwise."
                    )
            tried = True
        return peer(inputs, targets)

    return call


def _summed_loss(problem: Problem) -> Callable[[nn.Module, Any, Any], Tensor]:
    """The sum of the losses that the samples would have alone, which the libraries take apart."""
    summed = SummedLoss(problem) if problem.work.loss_fn is not None else None
    unhooked = problem if summed else _alias(problem)

    def loss(model: nn.Module, inputs: Any, targets: Any) -> Tensor:
        size = batch.batch_size(inputs, targets)
        if summed:
            return summed(problem.cast(call_model, model, inputs), targets, size)
        mean = is_mean(unhooked, (inputs, targets), size, "Use method=vmap.")
        own = problem.loss_from(problem.cast(call_model, model, inputs), targets)
        return own * size if mean else own

    return loss


def _require_adding_up(found: Gradients, totals: Gradients, autocast: bool) -> None:
    """Their rules miss some cases that only a later batch brings, such as a padding index."""
    sizes = {name: norms([rows]).sum() for name, rows in found.items() if rows is not None}
    negligible = 1e-6 * sum(sizes.values())
    for name, total in totals.items():
        off = (found[name].sum(0) if name in sizes else 0) - total.to_dense()
        rounding = 2e-2 if autocast or total.element_size() < 4 else 1e-3
        if off.norm() > rounding * sizes.get(name, 0) + negligible:
            raise Unsupported(
                f"This library's gradients of {name} do not add up to autograd's. "
                "Use method=layerwise."
            )


def _collect(problem: Problem, attribute: str) -> Callable[[], Any]:
    parameters = problem.trainable()

    def collect() -> Any:
        found = {name: getattr(p, attribute, None) for name, p in parameters.items()}
        totals = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        for p in parameters.values():
            p.grad = None
            setattr(p, attribute, None)
        if problem.autocast:
            found = {n: g if g is None else g.to(parameters[n].dtype) for n, g in found.items()}
        if problem.varying:
            _require_adding_up(found, totals, bool(problem.autocast))
        return problem.per_sample.of_rows(found)

    return collect


def opacus(problem: Problem, mode: str = "hooks") -> Call:
    from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights

    if not problem.model.training:
        raise Unsupported("Opacus collects gradients only in train mode. Use method=layerwise.")
    loss = _summed_loss(problem)
    kind = GradSampleModule if mode == "hooks" else GradSampleModuleExpandedWeights
    wrapped = kind(problem.model, loss_reduction="sum")
    collect = _collect(problem, "grad_sample")

    def call(inputs: Any, targets: Any) -> Any:
        loss(wrapped, inputs, targets).backward()
        return collect()

    return call


def backpack(problem: Problem, save_memory: bool = False) -> Call:
    """`save_memory` chooses its other algorithm for convolutions, which is often the faster."""
    import backpack as library
    from backpack.core.derivatives.convnd import weight_jac_t_save_memory

    loss = _summed_loss(problem)
    library.extend(problem.model)
    collect = _collect(problem, "grad_batch")

    def call(inputs: Any, targets: Any) -> Any:
        total = loss(problem.model, inputs, targets)
        with (
            library.backpack(library.extensions.BatchGrad()),
            weight_jac_t_save_memory(save_memory),
        ):
            total.backward()
        found = collect()
        if isinstance(found, dict) and (lacking := [n for n, g in found.items() if g is None]):
            raise Unsupported(f"BackPACK gave no gradient for {lacking[0]}. Use method=layerwise.")
        return found

    return call
