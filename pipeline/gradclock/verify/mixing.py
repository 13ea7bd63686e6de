"""How much of a batch's gradient its samples do not give by themselves."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradclock.methods.layerwise.losses import SampleLosses
from gradclock.methods.layerwise.replay import ordered
from gradclock.methods.layerwise.scalars import Scalars, Step
from gradclock.methods.loop import each_sample
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.reverse import Backward
from gradclock.quantities.per_sample import filled
from gradclock.verify.difference import thinned
from gradclock.workloads import batch

_PRIME = 16381  # so that no weight's rows line up with it


def _joined(problem: Problem, gradients: Gradients) -> Tensor:
    whole = filled(gradients, problem.trainable()).values()
    pieces = [thinned(g, 1 << 17).cpu().double() for g in whole]
    return torch.cat(pieces).nan_to_num(0.0)  # an ignored sample's mean loss is 0/0


def _gradient(problem: Problem, value: Tensor) -> Tensor:
    weights = problem.trainable()
    found = torch.autograd.grad(value, [*weights.values()], retain_graph=True, allow_unused=True)
    return _joined(problem, dict(zip(weights, found, strict=True)))


def _replayed(problem: Problem, inputs: Any, targets: Any, alone: list[Tensor]) -> float:
    """How far each sample's part of the batch's loss is from its own, in gradient."""
    problem = replace(problem, learnt={"joined": True})
    with suppress(RuntimeError), problem.restored():
        losses = SampleLosses(problem)(problem.forward, *batch.cloned((inputs, targets)))
        inside = torch.stack([_gradient(problem, loss) for loss in losses])
        return float((inside - torch.stack(alone)).norm() / torch.stack(alone).norm())
    return math.inf


def _by_term(problem: Problem, inputs: Any, targets: Any) -> Iterator[Tensor]:
    """The gradient of each sum in each sample's own loss."""
    size = batch.batch_size(inputs, targets)
    for i in range(size):
        data = batch.cloned(batch.cut_out((inputs, targets), slice(i, i + 1), size))
        with problem.restored():
            with (noted := Scalars(1)):
                root = noted.step_of(problem.loss(*data))
            for step in ordered([root] if type(root) is Step else []):
                reduces = any(isinstance(t, Tensor) and t.dim() for t in step.leaves)
                if reduces and step.value.requires_grad:
                    yield _gradient(problem, step.value.sum())


def _folded(gradient: Tensor) -> Tensor:
    """A short vector to which every value adds, as a loss may have hundreds of terms."""
    return F.pad(gradient, (0, -len(gradient) % _PRIME)).view(-1, _PRIME).sum(0)


def _outside(together: Tensor, parts: list[Tensor]) -> float:
    """The share of a gradient that no weighted sum of the parts gives."""
    columns = F.normalize(torch.stack(parts, dim=1), dim=0, eps=1e-300)
    weights = torch.linalg.lstsq(columns, together[:, None], 1e-6, driver="gelsd").solution
    return float((together - (columns @ weights)[:, 0]).norm() / together.norm())


def mixed_share(problem: Problem, inputs: Any, targets: Any) -> float:
    """The share of the batch's gradient that the samples' own do not give. NaN if it has none."""
    with problem.restored():
        together = _joined(problem, Backward(problem)(*batch.cloned((inputs, targets))))
    alone = [_joined(problem, g) for g in each_sample(problem, inputs, targets)]
    if not together.any():
        return math.nan
    off = _outside(together, alone)
    if off > 1e-5:  # a loss that weighs its parts by counts of the batch mixes nothing
        off = min(off, _replayed(problem, inputs, targets, alone))
    if off > 1e-5:  # nor does one that averages its terms in ways that cannot be replayed
        parts = chain(alone, _by_term(problem, inputs, targets))
        off = _outside(_folded(together), list(map(_folded, parts)))
    return off
