"""Other libraries' per-sample gradients, each at the settings that suit it best."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.losses import SampleLosses
from gradclock.methods.layerwise.samples import Clipped
from gradclock.methods.loop import norms
from gradclock.methods.problem import Builder, Call, Gradients, Problem
from gradclock.methods.workload import call_model
from gradclock.torch_ext import batch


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


def _losses(problem: Problem) -> Callable[[nn.Module, Any, Any], Tensor]:
    """Shape (B,). The libraries take their sum apart, and follow the samples only if they must."""
    losses, has_rows = SampleLosses(_alias(problem)), False  # its trials must not reach their hooks

    def each(model: nn.Module, inputs: Any, targets: Any) -> Tensor:
        nonlocal has_rows
        forward, size = partial(problem.cast, call_model, model), batch.batch_size(inputs, targets)
        if has_rows and size > 1:
            return losses.of_output(problem, forward(inputs), targets, size)
        found = losses(inputs, targets, losses.tracker(size), forward)
        has_rows = size > 1 and not losses.joined
        return found

    return each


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


def _collect(problem: Problem, attribute: str) -> Callable[[Tensor], Any]:
    parameters = problem.trainable()

    def collect(losses: Tensor) -> Any:
        found = {name: getattr(p, attribute, None) for name, p in parameters.items()}
        totals = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        for p in parameters.values():
            p.grad = None
            setattr(p, attribute, None)
        if attribute == "grad_batch" and (lacking := [n for n, g in found.items() if g is None]):
            raise Unsupported(f"BackPACK gave no gradient for {lacking[0]}. Use method=layerwise.")
        for name, g in found.items():
            if g is not None and len(g) != len(losses):
                raise Unsupported(
                    f"This library gives no gradient of {name} for each sample, as its layer's "
                    "input has no row for each. Use method=layerwise."
                )
        if problem.autocast:
            found = {n: g if g is None else g.to(parameters[n].dtype) for n, g in found.items()}
        if problem.dynamic:
            _require_adding_up(found, totals, bool(problem.autocast))
        unused = {
            n: p.new_zeros(len(losses), *p.shape) for n, p in parameters.items() if found[n] is None
        }
        found |= unused
        return problem.per_sample.with_losses(parameters, problem.per_sample.of_rows(found), losses)

    return collect


def _require_training(problem: Problem) -> None:
    if not problem.model.training:
        raise Unsupported("Opacus collects gradients only in train mode. Use method=layerwise.")


def opacus(problem: Problem, mode: str = "hooks") -> Call:
    from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights

    _require_training(problem)
    each = _losses(problem)
    kind = GradSampleModule if mode == "hooks" else GradSampleModuleExpandedWeights
    wrapped = kind(problem.model, loss_reduction="sum")
    collect = _collect(problem, "grad_sample")

    def call(inputs: Any, targets: Any) -> Any:
        (losses := each(wrapped, inputs, targets)).sum().backward()
        return collect(losses)

    return call


def opacus_ghost(problem: Problem) -> Call:
    """One backward pass for the norms, and one for the sum, as its own loss wrapper makes them."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    _require_training(problem)
    each, weights = _losses(problem), problem.trainable()
    max_norm = cast(Any, problem.goal).max_norm
    wrapped = GradSampleModuleFastGradientClipping(problem.model, loss_reduction="sum")

    def call(inputs: Any, targets: Any) -> Clipped:
        (losses := each(wrapped, inputs, targets)).sum().backward(retain_graph=True)
        found = wrapped.get_norm_sample()
        wrapped.zero_grad(set_to_none=True)
        wrapped.disable_hooks()
        try:
            losses.backward((max_norm / found).clamp(max=1).to(losses))
        finally:
            wrapped.enable_hooks()
        total = {
            name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in weights.items()
        }
        wrapped.zero_grad(set_to_none=True)
        return Clipped(total, found, losses.detach())

    return call


def backpack(problem: Problem, save_memory: bool = False) -> Call:
    """`save_memory` chooses its other algorithm for convolutions, which is often the faster."""
    import backpack as library
    from backpack.core.derivatives.convnd import weight_jac_t_save_memory

    each = _losses(problem)
    library.extend(problem.model)
    collect = _collect(problem, "grad_batch")

    def call(inputs: Any, targets: Any) -> Any:
        losses = each(problem.model, inputs, targets)
        with (
            library.backpack(library.extensions.BatchGrad()),
            weight_jac_t_save_memory(save_memory),
        ):
            losses.sum().backward()
        return collect(losses)

    return call
