"""Holding each tensor that a model's own loss reduces to what a sample makes alone.

A check of the gradient misses a term that is small or zero now, and grows later.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradclock.methods.layerwise import replay
from gradclock.methods.layerwise.scalars import Step

_ENOUGH = 2  # with only one sample's part in it, a sum over the batch equals that sample's


class Term(NamedTuple):
    step: Step
    position: int  # among the step's leaves
    axis: int | None  # of the samples. None if the tensor seems the same for all

    def rows(self, size: int, interleaved: bool) -> Tensor:
        tensor = self.step.leaves[self.position].detach().to_dense()
        if self.axis is None:
            return tensor.reshape(1, -1).expand(size, -1)
        return replay.rows(tensor, self.axis, size, interleaved).reshape(size, -1)


def terms_of(steps: list[Step], known: replay.Known) -> list[Term]:
    return [
        Term(step, position, axis)
        for step, own in zip(steps, known.roles, strict=True)
        for position, (leaf, axis) in enumerate(zip(step.leaves, own, strict=True))
        if isinstance(leaf, Tensor) and leaf.dim() and leaf.numel()
    ]


def _active(rows: Tensor) -> list[int]:
    """The first samples that have a part in the term."""
    return rows.any(1).nonzero()[:_ENOUGH, 0].tolist()


def idle(terms: list[Term], form: int, learnt: dict[Any, Any]) -> list[tuple[int, Term]]:
    return [(i, term) for i, term in enumerate(terms) if (form, i, _ENOUGH) not in learnt]


def woken(
    terms: list[tuple[int, Term]], form: int, size: int, interleaved: bool
) -> dict[Any, bool]:
    """What there is to learn: how many samples have a part in each term."""
    counts = {i: len(_active(term.rows(size, interleaved))) for i, term in terms}
    return {(form, i, n + 1): True for i, count in counts.items() for n in range(count)}


def telling(terms: list[Term], size: int, interleaved: bool) -> set[int]:
    """The samples on which a wrong cut would show."""
    return {0, size - 1}.union(*(_active(term.rows(size, interleaved)) for term in terms))


def require_same(
    terms: list[Term], twins: dict[int, dict[Step, Step]], size: int, interleaved: bool
) -> None:
    """`twins` pairs the batch's steps with those of some samples alone."""
    for term in terms:
        own = {i: pairs[term.step].leaves[term.position] for i, pairs in twins.items()}
        alone = [(t.value if type(t) is Step else t).detach().to_dense() for t in own.values()]
        inside = term.rows(size, interleaved)[list(twins)]
        if any(t.numel() != inside.shape[1] for t in alone) or _differ(
            inside, torch.stack([t.flatten() for t in alone])
        ):
            raise replay.refusal(
                "has a term that is scaled, reduced or reordered over the batch before its last sum"
            )


def _differ(inside: Tensor, alone: Tensor) -> bool:
    rounding = torch.finfo(inside.dtype).eps ** 0.5 if inside.is_floating_point() else 0
    wide = torch.promote_types(inside.dtype, torch.float64)
    a, b = (t.cpu().to(wide).nan_to_num(0.0, 0.0, 0.0) for t in (inside, alone))
    return bool((a - b).norm() > max(rounding, 0.01) * b.norm())
