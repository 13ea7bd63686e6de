"""Which sample each element of a tensor belongs to."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, ...]


class Rows(NamedTuple):
    """In row-major order, runs of `inner` elements go to `number` rows in turn. Reshapes keep that.

    Row i is sample i's, or with `owners`, sample `owners[i]`'s. An owner of -1 is no sample.
    """

    inner: int
    number: int
    owners: tuple[int, ...] | None = None


@lru_cache(4096)
def locate(shape: Shape, inner: int, count: int) -> tuple[int, int] | None:
    """The axis that holds the rows, and how many of its entries lie together in one row."""
    span = math.prod(shape)
    for axis, length in enumerate(shape):
        stride = span // length
        if inner % stride == 0 and span % (inner * count) == 0:
            return axis, inner // stride
        span = stride
    return None


def along(shape: Shape, axis: int, fold: int, rows: Rows) -> Rows:
    """The same rows, on an axis of another tensor."""
    return Rows(fold * math.prod(shape[axis + 1 :]), rows.number, rows.owners)


def owners_of(rows: Rows, fold: int, length: int) -> list[int]:
    """The sample of each entry of an axis."""
    turn = [owner for owner in rows.owners or range(rows.number) for _ in range(fold)]
    return turn * (length // len(turn))


def simplest(shape: Shape, axis: int, owners: Sequence[int], size: int) -> Rows:
    """Rows in the samples' order, where that explains these owners."""
    stride, (each, rest) = math.prod(shape[axis + 1 :]), divmod(len(owners), size)
    for fold in (fold for fold in range(0 if rest else each, 0, -1) if each % fold == 0):
        if all(owner in (-1, i // fold % size) for i, owner in enumerate(owners)):
            return Rows(stride * fold, size)
    if len(set(owners)) == 1:  # all of it is one sample's, on whichever axis that showed
        return Rows(math.prod(shape), 1, (owners[0],))
    return Rows(stride, len(owners), tuple(owners))


def merged(shape: Shape, claims: Sequence[Rows], size: int) -> Rows | None:
    """The one assignment that agrees with all of these, if there is one."""
    axes, known = set(), dict[int, int]()
    if any(rows.owners is None for rows in claims):  # one sample's part does not show the axis
        claims = [rows for rows in claims if len({*(rows.owners or ())} - {-1}) != 1]
    for rows in set(claims):
        if not (place := locate(shape, rows.inner, rows.number)):
            return rows if len(set(claims)) == 1 else None
        axes.add(axis := place[0])
        for i, owner in enumerate(owners_of(rows, place[1], shape[axis])):
            if len(axes) > 1 or (owner >= 0 and known.setdefault(i, owner) != owner):
                return None
    return simplest(shape, axis, [known.get(i, -1) for i in range(shape[axis])], size)


def numbered(shape: Shape, rows: Rows, device: torch.device) -> Tensor:
    """Each element's sample."""
    owners = torch.arange(rows.number, device=device)
    owners = owners if rows.owners is None else owners.new_tensor(rows.owners)
    outer = math.prod(shape) // (rows.inner * rows.number)
    return owners[:, None].expand(outer, -1, rows.inner).reshape(shape)


def owners_by(shape: Shape, rows: Rows) -> np.ndarray:
    """As `numbered`, in an array that is broadcast to the shape."""
    if place := 0 not in shape and locate(shape, rows.inner, rows.number):
        axis, fold = place
        return np.reshape(owners_of(rows, fold, shape[axis]), (-1, *[1] * (len(shape) - axis - 1)))
    return numbered(shape, rows, torch.device("cpu")).numpy()


class Split(NamedTuple):
    """Turns a tensor into `size` small ones, a sample's each, on a new first axis."""

    axis: int
    fold: int
    rows: Rows
    size: int

    def __call__(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        axis = self.axis if axis is None else axis
        length = tensor.shape[axis]
        if self.rows.owners is not None:
            return grouped(tensor, axis, owners_of(self.rows, self.fold, length), self.size)
        if length == self.size * self.fold:
            tensor = tensor.unflatten(axis, (self.size, self.fold))
            return tensor.movedim(axis, 0) if axis else tensor
        tensor = tensor.unflatten(axis, (-1, self.size, self.fold))
        return tensor.movedim(axis + 1, 0).flatten(axis + 1, axis + 2)


def grouped(tensor: Tensor, axis: int, owners: Sequence[int], size: int) -> Tensor:
    """As `Split`, for samples with unequal numbers of entries: zeros fill up the shorter."""
    groups: list[list[int]] = [[] for _ in range(size + 1)]
    for i, owner in enumerate(owners):
        groups[owner].append(i)
    most = max(1, *map(len, groups[:size]))
    index = [i for group in groups[:size] for i in group + [len(owners)] * (most - len(group))]
    padded = torch.cat([tensor, torch.zeros_like(tensor.narrow(axis, 0, 1))], axis)
    taken = padded.index_select(axis, torch.tensor(index, device=tensor.device))
    return taken.unflatten(axis, (size, most)).movedim(axis, 0)
