"""Repeating a model's noted steps for each sample, on its part of the tensors that they reduced."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.scalars import Scalars, Step
from gradclock.pickling import name_of
from gradclock.torch_private import write_count

_VARIES = "picks a varying number of values from each sample"
_READ = "uses a number that Python read from the batch"
_PLAIN = int, float


class Known(NamedTuple):
    """The lists have an entry for each `ordered` step."""

    roles: list[list[int | None]]  # for each argument
    numbers: list[list[float]]  # as first seen: a count may pass for a constant on one batch
    interleaved: bool  # whether a folded axis has the samples in turn, as time-first ones do


def _numbers(step: Step) -> list[float]:
    return [leaf for leaf in step.leaves if type(leaf) in _PLAIN]


def ordered(roots: list[Step]) -> list[Step]:
    """Each step after those that it needs."""
    done: dict[Step, None] = {}
    stack = roots[::-1]
    while stack:
        needed = [s for s in stack[-1].leaves if type(s) is Step and s not in done]
        if needed:
            stack += needed
        else:
            done[stack.pop()] = None
    return list(done)


def form(steps: list[Step]) -> tuple[Any, ...]:
    """What two batches have in common if the same code made their numbers."""
    places = {step: i for i, step in enumerate(steps)}

    def gist(leaf: Any) -> Any:
        if type(leaf) is Step:
            return places[leaf]
        return (leaf.dim(),) if isinstance(leaf, Tensor) else None

    return tuple((name_of(step.function), *map(gist, step.leaves)) for step in steps)


def refusal(what: str) -> Unsupported:
    return Unsupported(
        f"The loss {what}, which hides each sample's part of it. Have the model return a row of "
        "predictions for each sample and pass a loss_fn, or use method=loop."
    )


def _role(leaf: Any, twin: Any, size: int) -> int | None:
    """A tensor's axis that grows with the batch, or the power of its size in a number."""
    if isinstance(leaf, Tensor) and leaf.dim():
        alone = twin.value if type(twin) is Step else twin
        if leaf.shape == alone.shape:
            return None
        if leaf.numel() != size * alone.numel():
            raise refusal(_VARIES)
        pairs = zip(leaf.shape, alone.shape, strict=False)
        return (
            next(i for i, (a, b) in enumerate(pairs) if a != b) if leaf.dim() == alone.dim() else 0
        )
    if not isinstance(leaf, int | float) or not isinstance(twin, int | float) or leaf == twin:
        return None
    for power in (1, -1):
        if abs(twin * size**power - leaf) <= 1e-12 * abs(leaf):
            return power
    raise refusal(_READ)


def rows(tensor: Tensor, axis: int, size: int, interleaved: bool) -> Tensor:
    if tensor.shape[axis] % size:
        raise refusal("reduces a tensor that cannot be cut into samples")
    return tensor.unflatten(axis, (-1, size) if interleaved else (size, -1)).movedim(
        axis + interleaved, 0
    )


def is_folded(steps: list[Step], known: Known, size: int) -> bool:
    """Whether a sample has several entries on the batch's axis. Only then can the order show."""
    return any(
        isinstance(leaf, Tensor) and axis is not None and leaf.shape[axis] > size
        for step, own in zip(steps, known.roles, strict=True)
        for leaf, axis in zip(step.leaves, own, strict=True)
    )


def paired(roots: list[Step], twins: list[Any]) -> dict[Step, Step]:
    """Each step's twin. The `twins` of the roots come from one sample alone."""
    pairs = dict(zip(roots, twins, strict=False))
    for step in reversed(ordered(roots)):
        twin = pairs.get(step)
        if type(twin) is not Step or len(twin.leaves) != len(step.leaves):
            raise refusal("takes other steps for one sample than for several")
        both = zip(step.leaves, twin.leaves, strict=True)
        pairs |= {leaf: other for leaf, other in both if type(leaf) is Step}
    return pairs


def learn(steps: list[Step], twins: dict[Step, Step], size: int) -> Known:
    """The twins are the first sample's."""
    found, misses = [], [0.0, 0.0]
    for step in steps:
        both = list(zip(step.leaves, twins[step].leaves, strict=True))
        found.append([_role(leaf, other, size) for leaf, other in both])
        for (leaf, other), axis in zip(both, found[-1], strict=True):
            if isinstance(leaf, Tensor) and isinstance(other, Tensor) and axis is not None:
                for interleaved in (False, True):
                    first = rows(leaf, axis, size, interleaved)[0].flatten()
                    misses[interleaved] += int((~first.isclose(other.flatten(), 1e-2)).sum())
    return Known(found, list(map(_numbers, steps)), misses[True] < misses[False] / 2)


def _cut(steps: list[Step], known: Known, size: int) -> Iterator[Tensor]:
    for step, own in zip(steps, known.roles, strict=True):
        tensors = [
            (t, axis) for t, axis in zip(step.leaves, own, strict=True) if isinstance(t, Tensor)
        ]
        for (tensor, axis), writes in zip(tensors, step.writes, strict=True):
            if axis is not None:
                if write_count(tensor) != writes:
                    raise refusal("overwrites a tensor after reducing it")
                yield rows(tensor, axis, size, known.interleaved)


def _require_even(noted: Scalars, steps: list[Step], known: Known) -> None:
    """Samples that bring unequal parts may still add up to a multiple of their number."""
    for step, own, first in zip(steps, known.roles, known.numbers, strict=True):
        if any(leaf in noted.picked for leaf in step.leaves):
            raise refusal(_VARIES)
        grows = any(
            role and type(leaf) in _PLAIN for leaf, role in zip(step.leaves, own, strict=True)
        )
        if noted.read and (grows or _numbers(step) != first):
            raise refusal(_READ)


def each_alone(noted: Scalars, wanted: list[Step], known: Known, size: int) -> list[Tensor]:
    """The `wanted` numbers, each of shape (B,)."""
    _require_even(noted, steps := ordered(wanted + noted.fed_back), known)

    def alone(parts: list[Tensor], _: Tensor) -> list[Tensor]:
        remaining, values = iter(parts), dict[Step, Tensor]()

        def own(leaf: Any, role: int | None) -> Any:
            if type(leaf) is Step:
                return values.get(leaf, leaf.value)
            if role is None:
                return leaf
            return next(remaining) if isinstance(leaf, Tensor) else leaf / size**role

        for step, its in zip(steps, known.roles, strict=True):
            if any(r is not None for r in its) or any(
                type(s) is Step and s in values for s in step.leaves
            ):
                args, kwargs = step.rebuild(list(map(own, step.leaves, its)))
                value = step.function(*args, **kwargs)
                values[step] = value if step.value.requires_grad else value.detach()
        if any(step in values for step in noted.fed_back):
            raise refusal("scales the samples by a sum over the whole batch")
        return [values.get(step, step.value) for step in wanted]

    return torch.vmap(alone)(list(_cut(steps, known, size)), torch.empty(size, device="cpu"))
