"""One use of one weight, for all the samples: its gradients, in factors where those are smaller."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradclock.torch_ext.private import is_tracing

_TINY = 1e-24  # a squared norm beside which a position's own may have underflowed
_MOST_CANCELLED = 50  # times by which the positions' own squares may exceed that of their sum


def can_read(tensor: Tensor) -> bool:
    """Whether its values can steer the work, with no wait for a device and nothing recording."""
    return tensor.is_cpu and not is_tracing()


def wide(tensor: Tensor) -> Tensor:
    """At least float32, as sums over many half-precision products lose their digits."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def squares_of(rows: Tensor) -> Tensor:
    """Shape (B,). In two steps, as one sum of millions of squares loses digits."""
    rows = wide(rows).reshape(len(rows), -1)
    piece = math.gcd(rows.shape[1], 1 << 10) if rows.shape[1] > 1 << 14 else rows.shape[1]
    if piece in (1, rows.shape[1]):
        return vector_norm(rows, dim=1).square()
    return vector_norm(rows.unflatten(1, (-1, piece)), dim=2).square().sum(1)


def scaled(tensor: Tensor, weights: Tensor) -> Tensor:
    tensor = wide(tensor)
    return tensor * weights.to(tensor).view(-1, *[1] * (tensor.dim() - 1))


@dataclass
class FactoredGradient:
    """Each tensor in it has a row for each sample. Results have the weight's order of elements."""

    def dense(self, out: Tensor | None = None) -> Tensor:
        """Shape (B, ...), in memory of its own, which is `out`'s if that is given."""
        raise NotImplementedError

    def added_to(self, total: Tensor) -> Tensor:
        return total.add_(self.dense().reshape(total.shape))

    def weighted(self, weights: Tensor) -> Tensor:
        rows = self.dense()
        return weights.to(rows) @ rows.reshape(len(rows), -1)

    def weighted_onto(self, total: Tensor, weights: Tensor) -> Tensor:
        return total.add_(self.weighted(weights).reshape(total.shape))

    def dot(self, vector: Tensor) -> Tensor:
        rows = self.dense()
        return rows.reshape(len(rows), -1) @ vector.flatten().to(rows)

    def squares(self, grams: "Grams | None" = None) -> Tensor:
        return squares_of(self.dense())

    def compact(self) -> "FactoredGradient":
        """The form to keep: the one in which norms and sums are cheapest."""
        return self

    def trimmed(self) -> "FactoredGradient":
        """Without the positions that add nothing for any sample, if those are most."""
        return self

    def swapped(self, rows: int, columns: int) -> "FactoredGradient":
        """For a weight that was transposed into this shape."""
        return Dense(self.dense().reshape(-1, rows, columns).mT, fresh=True)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def take(self, samples: Any) -> "FactoredGradient":
        return replace(self, **{name: t[samples] for name, t in self.tensors().items()})


@dataclass
class Dense(FactoredGradient):
    rows: Tensor
    fresh: bool = False  # whether `dense` may give its memory away

    def dense(self, out: Tensor | None = None) -> Tensor:
        if out is not None:
            return out.view(self.rows.shape).copy_(self.rows)
        rows = wide(self.rows)
        return (
            rows.contiguous() if self.fresh else rows.clone(memory_format=torch.contiguous_format)
        )

    def added_to(self, total: Tensor) -> Tensor:
        total.view(self.rows.shape).add_(self.rows)
        return total

    def _flat(self) -> Tensor:
        return wide(self.rows).reshape(len(self.rows), math.prod(self.rows.shape[1:]))

    def weighted(self, weights: Tensor) -> Tensor:
        return weights.to(flat := self._flat()) @ flat

    def dot(self, vector: Tensor) -> Tensor:
        return (flat := self._flat()) @ vector.flatten().to(flat)

    def squares(self, grams: "Grams | None" = None) -> Tensor:
        return squares_of(self.rows)

    def compact(self) -> FactoredGradient:
        return Dense(self.rows)


def _gram(a: Tensor, b: Tensor) -> Tensor:
    return wide(a) @ wide(b).mT


class Grams:
    """It keeps the latest, as neighbouring layers often share an input, as in attention."""

    def __init__(self, is_eager: bool = True) -> None:
        """A recording cannot look whether digits were lost, so its matrices are in float64."""
        self.is_eager = is_eager
        self.kept: list[tuple[Tensor, Tensor]] = []

    def of(self, *factors: Tensor) -> list[Tensor]:
        def gram(t: Tensor) -> Tensor:
            same = (g for old, g in self.kept if can_read(t) and old.is_set_to(t))
            if (known := next(same, None)) is not None:
                return known
            precise = t if self.is_eager else t.double()
            return _gram(precise, precise)

        self.kept = [(t, gram(t)) for t in factors]
        return [g for _, g in self.kept]


@dataclass
class Outer(FactoredGradient):
    """`left` (B, positions, rows) times `right` (B, positions, columns), summed over positions."""

    left: Tensor
    right: Tensor
    live: Tensor | None = None  # (B, positions): where neither is zero, as padding's gradient is

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[2], self.right.shape[2]

    def dense(self, out: Tensor | None = None) -> Tensor:
        left, right = wide(self.left).mT, wide(self.right)
        out = out if out is None else out.view(-1, *self.shape)
        return (torch.mul if right.shape[1] == 1 else torch.bmm)(left, right, out=out)

    def added_to(self, total: Tensor) -> Tensor:
        total.view(-1, *self.shape).baddbmm_(wide(self.left).mT, wide(self.right))
        return total

    def weighted(self, weights: Tensor) -> Tensor:
        parts = [wide(self.left), wide(self.right), weights[:, None].expand(self.left.shape[:2])]
        parts += [] if self.live is None else [self.live]
        if self.left.stride(0) < self.left.stride(1):  # the sequence came first: spare a copy
            parts = [part.transpose(0, 1) for part in parts]
        left, right, factors, *live = (part.flatten(0, 1) for part in parts)
        narrow, broad = (left, right) if left.shape[1] < right.shape[1] else (right, left)
        if live and len(kept := live[0].nonzero()[:, 0]) < 0.9 * len(left):
            narrow, broad, factors = (t.index_select(0, kept) for t in (narrow, broad, factors))
            narrow.mul_(factors.to(narrow)[:, None])
        else:
            narrow = scaled(narrow, factors)
        return narrow.mT @ broad if left.shape[1] < right.shape[1] else broad.mT @ narrow

    def dot(self, vector: Tensor) -> Tensor:
        left = wide(self.left)
        return (left @ vector.reshape(self.shape).to(left)).mul_(self.right).sum((1, 2))

    def squares(self, grams: Grams | None = None) -> Tensor:
        """From the factors' Gram matrices, which lose twice the digits where positions cancel."""
        if self.left.shape[1] == 1:
            return squares_of(self.left) * squares_of(self.right)
        grams = grams or Grams()
        terms = torch.mul(*grams.of(self.left, self.right))
        squares, apart = terms.sum((1, 2)), terms.diagonal(0, 1, 2)
        if not grams.is_eager:
            return squares.to(wide(self.left[:0]).dtype)
        if can_read(terms):
            self.live = (apart != 0) | (squares < _TINY)[:, None]
        for i in (squares * _MOST_CANCELLED < apart.sum(1)).nonzero()[:, 0].tolist():
            squares[i] = squares_of(self.take(slice(i, i + 1)).dense())[0]
        return squares

    def inner(self, other: "Lookup") -> Tensor:
        left = self.left.gather(2, other.ids[:, None].expand(-1, self.left.shape[1], -1))
        return _gram(self.right, other.right).mul_(left).sum((1, 2))

    def compact(self) -> FactoredGradient:
        rows, columns = self.shape
        is_smaller = rows * columns <= self.left.shape[1] * (rows + columns)
        return Dense(self.dense()) if is_smaller else self

    def trimmed(self) -> FactoredGradient:
        length = self.left.shape[1]
        for factor in (self.left, self.right) if can_read(self.left) else ():
            if factor.numel() and 2 * factor[:, :, 0].any(0).sum() <= length:  # a glance first
                kept = (factor.abs().amax((0, 2)) != 0).nonzero()[:, 0]
                if 0 < 2 * len(kept) <= length:
                    return Outer(self.left.index_select(1, kept), self.right.index_select(1, kept))
        return self

    def swapped(self, rows: int, columns: int) -> FactoredGradient:
        if self.shape == (rows, columns):
            return Outer(self.right, self.left)
        return super().swapped(rows, columns)


@dataclass
class Lookup(FactoredGradient):
    """`right` (B, positions, columns), added into the rows `ids` (B, positions) of a table."""

    ids: Tensor
    right: Tensor
    words: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.words, self.right.shape[2]

    def dense(self, out: Tensor | None = None) -> Tensor:
        like = wide(self.right[:0])
        zeros = like.new_zeros(len(self.ids), *self.shape) if out is None else out.zero_()
        return self.added_to(zeros)

    def added_to(self, total: Tensor) -> Tensor:
        rows = self.ids + self.words * torch.arange(len(self.ids), device=total.device)[:, None]
        total.view(-1, self.shape[1]).index_add_(0, rows.flatten(), wide(self.right).flatten(0, 1))
        return total

    def weighted(self, weights: Tensor) -> Tensor:
        return self.weighted_onto(wide(self.right[:0]).new_zeros(self.shape), weights)

    def weighted_onto(self, total: Tensor, weights: Tensor) -> Tensor:
        right = scaled(self.right, weights).flatten(0, 1).to(total)
        total.view(self.shape).index_add_(0, self.ids.flatten(), right)
        return total

    def dot(self, vector: Tensor) -> Tensor:
        right = wide(self.right)
        return vector.reshape(self.shape).to(right)[self.ids].mul_(right).sum((1, 2))

    def squares(self, grams: Grams | None = None) -> Tensor:
        """With each sample's words numbered afresh, its table is no larger than its positions."""
        ids, order = self.ids.sort(1)
        ranks = (ids.diff(dim=1, prepend=ids[:, :1]) != 0).cumsum(1)
        renumbered = torch.empty_like(ranks).scatter_(1, order, ranks)
        return squares_of(Lookup(renumbered, self.right, ids.shape[1]).dense())

    def compact(self) -> FactoredGradient:
        return Dense(self.dense()) if self.words <= self.ids.shape[1] else self


def _concatenated(shares: Sequence[Any]) -> FactoredGradient:
    if len(shares) == 1:
        return shares[0]
    names = shares[0].tensors()
    return replace(shares[0], **{n: torch.cat([vars(s)[n] for s in shares], 1) for n in names})


def gathered(shares: Sequence[FactoredGradient]) -> list[FactoredGradient]:
    """The uses of one weight, with those of one form joined as further positions."""
    if len(shares) == 1:
        return list(shares)
    alike: dict[object, list[FactoredGradient]] = {}
    for share in shares:
        form = (type(share), share.shape) if isinstance(share, Outer | Lookup) else id(share)
        alike.setdefault(form, []).append(share)
    return sorted(map(_concatenated, alike.values()), key=lambda share: isinstance(share, Lookup))


def summed(shares: Sequence[FactoredGradient], out: Tensor | None = None) -> Tensor:
    total = shares[0].dense(out)
    for share in shares[1:]:
        total = share.added_to(total.contiguous())
    return total


def compacted(
    shares: Sequence[FactoredGradient], grams: Grams
) -> tuple[list[FactoredGradient], Tensor]:
    """The `gathered` uses of one weight in their cheapest form, and their sum's squared norms."""
    match kept := [share.compact() for share in shares]:
        case [only]:
            return kept, only.squares(grams)
        case [Outer() as head, Lookup() as table] if head.shape == table.shape:
            return kept, head.squares(grams) + table.squares() + 2 * head.inner(table)
    total = Dense(summed(kept))
    return [total], total.squares()
