"""Totals: what a pass computes from the whole batch, such as its loss, redone for each sample.

A total's first step reduces over the samples. Its later steps use only totals and shared values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.rows import Rows, Split, grouped
from gradclock.methods.ownership.calls import map_operands
from gradclock.methods.ownership.labels import Owners, apart_from
from gradclock.torch_ext.private import write_count

_UNEVEN = "reduces unequal parts of the samples by something other than a sum or a mean"


def hidden(what: str) -> Unsupported:
    return Unsupported(
        f"The loss {what}, which hides each sample's part of it. Have the model return a row of "
        "predictions for each sample and pass a loss_fn, or use method=loop."
    )


def class_counts(target: Tensor, ignored: int, weight: Tensor | None = None) -> Tensor:
    """How much each term of a loss over classes counts in their mean."""
    counts = target != ignored
    return counts if weight is None else weight[target.long() * counts] * counts


class Operand(NamedTuple):
    """A tensor, as it was when a step used it."""

    tensor: Tensor
    requires_grad: bool
    writes: int | None  # None for a total
    source: "Step | Owners | None"  # None if the samples share it


@dataclass(eq=False)
class Step:
    op: Any  # it does not work in place
    arguments: dict[str, Any]  # with an `Operand` for each tensor
    result: Tensor
    place: int  # among the operator's results
    terms: Owners | None  # of what it reduces, if it is a first step
    numbers: dict[str, Any] = field(default_factory=dict)  # by argument: the key to its power

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def operands(self) -> list[Operand]:
        given = (v if isinstance(v, list) else [v] for v in self.arguments.values())
        return [value for values in given for value in values if isinstance(value, Operand)]

    def run(self, tensors: list[Tensor], /, **changes: Any) -> Tensor:
        remaining = iter(tensors)

        def filled(value: Any) -> Any:
            return next(remaining) if isinstance(value, Operand) else value

        arguments = {name: map_operands(filled, value) for name, value in self.arguments.items()}
        found = self.op(**arguments | changes)
        return found if isinstance(found, Tensor) else found[self.place]


class Cut(NamedTuple):
    """How a tensor falls into samples."""

    axis: int
    owners: np.ndarray  # of its entries along that axis
    size: int

    @classmethod
    def of(cls, owners: Owners, shape: tuple[int, ...], size: int) -> "Cut":
        owners = np.broadcast_to(owners, shape)
        for axis in range(len(shape)):
            if ((line := apart_from(owners, axis).ravel()) >= 0).all():
                return cls(axis, np.broadcast_to(line, shape[axis]), size)
        raise hidden("joins single values of the samples, or reduces a tensor that has no rows")

    def counts(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=self.size)

    def __call__(self, tensor: Tensor) -> Tensor:
        """With the samples on a new first axis. Zeros fill up the shorter ones."""
        count, fold = len(self.owners), max(int((self.owners != 0).argmax()), 1)
        in_turn = np.arange(count) // fold % self.size
        if count % (fold * self.size) == 0 and (self.owners == in_turn).all():
            return Split(self.axis, fold, Rows(1, self.size), self.size)(tensor)
        return grouped(tensor, self.axis, self.owners.tolist(), self.size)

    def sums(self, tensor: Tensor) -> Tensor:
        return self(tensor).flatten(1).sum(1)


class Replay:
    """Gives a step's result for each sample alone, on a new first axis."""

    def __init__(self, size: int, powers: Mapping[Any, int]) -> None:
        self.size, self.powers = size, powers
        self.done: dict[Step, Tensor] = {}

    def __call__(self, root: Step) -> Tensor:
        stack = [root]
        while stack:
            sources = (operand.source for operand in stack[-1].operands)
            if needed := [s for s in sources if isinstance(s, Step) and s not in self.done]:
                stack += needed
            elif (step := stack.pop()) not in self.done:
                self.done[step] = self._repeated(step)
        return self.done[root]

    def _tensor(self, operand: Operand) -> Tensor:
        tensor = self.done[operand.source] if isinstance(operand.source, Step) else operand.tensor
        if operand.writes is not None and operand.writes != write_count(tensor):
            raise hidden("overwrites a tensor after reducing it")
        return as_used(tensor, operand.requires_grad)

    def _repeated(self, step: Step) -> Tensor:
        tensors = list(map(self._tensor, step.operands))
        try:
            if step.terms is not None and step.arguments.get("reduction"):
                return self._loss(step, tensors)
            return self._mapped(step, tensors)
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise hidden(f"uses {step.name} in a way that does not fit one sample") from error

    def _loss(self, step: Step, tensors: list[Tensor]) -> Tensor:
        assert step.terms is not None
        each = step.run(tensors, reduction=0)
        cut = Cut.of(step.terms, tuple(each.shape), self.size)
        if step.arguments["reduction"] == 2:
            return cut.sums(each)
        if "ignore_index" in step.arguments:
            counts = class_counts(tensors[1], step.arguments["ignore_index"], *tensors[2:])
        else:
            counts = torch.ones_like(each, dtype=torch.bool)
        return cut.sums(each) / cut.sums(counts)

    def _mapped(self, step: Step, tensors: list[Tensor]) -> Tensor:
        axes: list[int | None] = []
        for i, operand in enumerate(step.operands):
            axes.append(None if operand.source is None else 0)
            if isinstance(operand.source, np.ndarray):
                cut = Cut.of(operand.source, tuple(tensors[i].shape), self.size)
                if step.name in ("sum", "mean") and not step.result.dim():
                    return self._whole(step, cut, tensors[i])
                if len(set(cut.counts())) > 1:
                    raise hidden(_UNEVEN)
                tensors[i] = cut(tensors[i])
        return torch.vmap(self._alone(step), (axes,))(tensors).to(step.result.dtype)

    def _whole(self, step: Step, cut: Cut, tensor: Tensor) -> Tensor:
        rows = cut(tensor).flatten(1)
        if step.name == "sum":
            return rows.sum(1, dtype=step.result.dtype)
        if len(set(cut.counts())) == 1:
            return rows.mean(1, dtype=step.result.dtype)
        counts = cut.sums(torch.ones_like(tensor, dtype=torch.bool))
        return rows.sum(1, dtype=step.result.dtype) / counts

    def _alone(self, step: Step) -> Callable[[list[Tensor]], Tensor]:
        changes = {}
        for name, key in step.numbers.items():
            if power := self.powers.get(key):
                value = step.arguments[name]
                value = value.tensor if isinstance(value, Operand) else value
                changes[name] = value / self.size**power
        return lambda tensors: step.run(tensors, **changes)


def as_used(tensor: Tensor, requires_grad: bool) -> Tensor:
    """A custom autograd function, for one, gives a total a gradient that its steps do not show."""
    if requires_grad and not tensor.requires_grad:
        raise hidden("is made in steps whose gradient cannot be repeated for each sample")
    return tensor if requires_grad else tensor.detach()
