"""Whether a batch's loss is the mean or the sum of the losses of its parts."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.errors import Unsupported
from gradclock.methods.problem import Problem, substituted
from gradclock.methods.reverse import Backward
from gradclock.torch_ext import batch
from gradclock.torch_ext.randomness import ConstantDraws
from gradclock.torch_ext.samples import size_of

ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_BINARY, _CLASSES = (nn.BCELoss, nn.BCEWithLogitsLoss), (nn.CrossEntropyLoss, nn.NLLLoss)


def parts_of(data: Any, parts: int) -> Iterator[tuple[Any, float]]:
    """Each part of the batch, with its share of the samples."""
    size = size_of(*data)
    count = min(parts, size)
    for part in range(count):
        start, stop = part * size // count, (part + 1) * size // count
        yield batch.take(data, slice(start, stop), size), (stop - start) / size


def _declared(loss_fn: Any, targets: Any) -> str | None:
    """The reduction of one of torch's own losses, where it treats all samples alike."""
    if type(loss_fn) not in (*ELEMENTWISE, *_BINARY, *_CLASSES) or "forward" in vars(loss_fn):
        return None
    counts = isinstance(loss_fn, _CLASSES) and loss_fn.reduction == "mean"
    if counts and (loss_fn.weight is not None or (targets == loss_fn.ignore_index).any()):
        return None
    return loss_fn.reduction


def _probe(problem: Problem, data: Any) -> Tensor:
    """The loss, and its gradient for the last layer or else the inputs: that needs little graph."""
    fixed = {name: p.detach() for name, p in problem.model.named_parameters()}
    *data, wanted = problem.leaves()(*batch.cloned(data))
    if not problem.goal.of_inputs:
        wanted = {name: fixed[name].requires_grad_() for name in problem.cache["probed"]}
    loss = substituted(problem.model)(fixed, lambda: problem.loss(*data))
    found = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
    if problem.goal.of_inputs:  # a part has fewer rows, so add them up
        found = tuple(g.sum(0) if g.dim() else g for g in found)
    return torch.cat([t.detach().to_dense().flatten().cpu().double() for t in (loss, *found)])


def _last_layer(problem: Problem, data: Any, parts: int) -> list[str]:
    """The last two weights that the loss depends on."""
    first, _ = next(parts_of(data, parts))
    return [n for n, g in Backward(problem)(*batch.cloned(first)).items() if g is not None][-2:]


def is_mean(problem: Problem, data: Any, parts: int, remedy: str) -> bool:
    """Raises where it is neither: padding can make it so on any batch."""
    if declared := _declared(problem.work.loss_fn, data[1]):
        return declared == "mean"
    if "mean" in problem.cache and not problem.dynamic:
        return problem.cache["mean"]
    with problem.restored(), ConstantDraws():
        if not problem.goal.of_inputs and "probed" not in problem.cache:
            problem.cache["probed"] = _last_layer(problem, data, parts)
        whole = _probe(problem, data)
        pieces = [(_probe(problem, part), share) for part, share in parts_of(data, parts)]
    coarse = problem.autocast or any(p.element_size() < 4 for p in problem.model.parameters())
    errors = {}
    for mean in (True, False):
        terms = torch.stack([piece * (share if mean else 1) for piece, share in pieces])
        off, scale = terms.sum(0) - whole, terms.abs().sum(0) + 1e-100
        ratios = off[0].abs() / scale[0], off[1:].norm() / scale[1:].norm()
        errors[mean] = float(torch.stack(ratios).nan_to_num(math.inf).max())
    mean = min(errors, key=errors.__getitem__)
    if errors[mean] > (2e-2 if coarse else 1e-4):
        raise Unsupported(
            "The loss is neither the mean nor the sum of the parts' losses: it weights samples "
            f"unequally (class weights, padding) or couples them. {remedy}"
        )
    problem.cache["mean"] = mean
    return mean
