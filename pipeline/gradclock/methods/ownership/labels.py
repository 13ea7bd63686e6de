"""Which sample each element of a tensor was computed from: its owner.

Owners are NumPy arrays of the tensor's shape, broadcast along each axis on which they do not vary.
They are kept as a label on the tensor's memory, so that views and writes in place need no rule.
"""

import math
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradclock.methods.watch import home, takes_a_label

NOBODY, SEVERAL = -1, -2  # any other owner is a sample's number
_MOST_REMEMBERED = 4096
Owners = np.ndarray
Shape = tuple[int, ...]


class Label(NamedTuple):
    """Each `run` bytes of the memory go to the next owner of `turns`, round and round."""

    run: int
    turns: bytes

    def at(self, places: np.ndarray) -> Owners:
        turns = np.frombuffer(self.turns, np.int32)
        return turns[places // self.run % len(turns)]


class Layout(NamedTuple):
    """Where a tensor lies in its memory, in bytes."""

    shape: Shape
    strides: Shape
    offset: int
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        size = tensor.itemsize
        strides = tuple(step * size for step in tensor.stride())
        return cls(tuple(tensor.shape), strides, int(tensor.storage_offset()) * size, size)

    def reach(self, axes: list[int]) -> int:
        """From the first element to the last one along these axes."""
        return sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)

    def long_axes(self) -> list[int]:
        """Those with several entries, innermost first."""
        axes = (axis for axis, length in enumerate(self.shape) if length > 1)
        return sorted(axes, key=self.strides.__getitem__)


def nobody(rank: int) -> Owners:
    return np.full((1,) * rank, NOBODY, np.int32)


def on_axis(line: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return line.reshape([-1 if other == axis else 1 for other in range(rank)])


def small(owners: Owners) -> Owners:
    """With one entry left of each axis along which they are the same."""
    if not owners.size:
        return nobody(owners.ndim)
    owners = owners[(*(slice(None if step else 1) for step in owners.strides), ...)]
    for axis in range(owners.ndim):
        if owners.shape[axis] > 1 and (owners == (first := owners.take([0], axis))).all():
            owners = first
    return owners


def joined(*owners: Owners) -> Owners:
    """Of a result whose elements are each computed from the same place in all of these."""

    def both(a: Owners, b: Owners) -> Owners:
        return np.where((a == b) | (b == NOBODY), a, np.where(a == NOBODY, b, SEVERAL))

    return reduce(both, map(small, owners))


def pooled(owners: Owners, axes: list[int] | range) -> Owners:
    """Of a result whose elements are each computed from all the entries along these axes."""
    owners, along = small(owners), tuple(axes) if owners.ndim else ()
    highest = owners.max(along, keepdims=True)
    lowest = np.where(owners == NOBODY, highest, owners).min(along, keepdims=True)
    return np.where(highest == lowest, highest, SEVERAL)


def apart_from(owners: Owners, *kept: int) -> Owners:
    """Pooled along every other axis."""
    return pooled(owners, [axis for axis in range(owners.ndim) if axis not in kept])


def has_runs(owners: Owners, axis: int) -> bool:
    """Whether a sample has several entries in a row along this axis, as in a flattened batch."""
    line = np.moveaxis(small(owners), axis, 0)
    return bool(((line[1:] == line[:-1]) & (line[1:] >= 0)).any())


@lru_cache(4096)
def owners_in(label: Label | None, layout: Layout) -> Owners:
    rank = len(layout.shape)
    if label is None or 0 in layout.shape:
        return np.broadcast_to(nobody(rank), layout.shape)
    period = label.run * len(label.turns) // 4
    inner = [axis for axis in layout.long_axes() if layout.strides[axis] % period]
    starts = np.full((1,) * rank, layout.offset)
    while inner and (starts % label.run).max() + layout.reach(inner) >= label.run:
        axis = inner.pop()
        starts = starts + on_axis(np.arange(layout.shape[axis]) * layout.strides[axis], axis, rank)
    return np.broadcast_to(small(np.asarray(label.at(starts))), layout.shape)


def labelled(
    owners: Owners, layout: Layout, old: Label | None = None, nbytes: int = 0
) -> Label | None:
    """The label of memory once a tensor in it has these owners. None if no sample owns any of it.

    For a write into a part of the memory, `old` and `nbytes` describe the whole.
    """
    if 0 in layout.shape:
        return old
    owners = small(np.broadcast_to(owners, layout.shape)).astype(np.int32, copy=False)
    label = _remembered if owners.size <= _MOST_REMEMBERED else _label
    return label(owners.tobytes(), owners.shape, layout, old, nbytes)


def _label(
    data: bytes, shape: Shape, layout: Layout, old: Label | None, nbytes: int
) -> Label | None:
    owners, outer = np.frombuffer(data, np.int32).reshape(shape), layout.long_axes()
    nbytes = nbytes or layout.offset + layout.reach(outer) + layout.itemsize
    block = layout.itemsize  # so many bytes in a row have one owner
    while outer and layout.strides[outer[0]] == block and owners.shape[outer[0]] == 1:
        block *= layout.shape[outer.pop(0)]
    steps = [layout.strides[axis] for axis in outer]
    grain = math.gcd(block, layout.offset, nbytes, *steps, old.run if old else 0)
    places = np.arange(0, nbytes, grain)
    cells = old.at(places) if old else np.full(len(places), NOBODY, np.int32)
    written = np.lib.stride_tricks.as_strided(
        cells[layout.offset // grain :],
        [*(layout.shape[axis] for axis in outer), block // grain],
        [*(step // grain * 4 for step in steps), 4],
    )
    ordered = np.moveaxis(owners, outer, range(len(outer)))
    written[...] = ordered.reshape(*ordered.shape[: len(outer)], 1)
    return _shortest(cells, grain)


_remembered = lru_cache(1024)(_label)


def _shortest(cells: Owners, grain: int) -> Label | None:
    if (cells == NOBODY).all():
        return None
    run = int(np.gcd.reduce(np.flatnonzero(np.diff(cells)) + 1, initial=len(cells)))
    turns = cells[::run].tobytes()
    period = (turns * 2).find(turns, 1)
    return Label(run * grain, turns[: math.lcm(period, 4)])


@lru_cache(1024)
def _by_row(layout: Layout) -> Label | None:
    rows = np.arange(layout.shape[0], dtype=np.int32)
    return labelled(on_axis(rows, 0, len(layout.shape)), layout)


class Labels(dict[Any, Label | None]):
    """By `home`."""

    def owners(self, tensor: Tensor) -> Owners:
        at = home(tensor)
        return owners_in(self.get(at), Layout.of(tensor)) if at else nobody(tensor.dim())

    def with_rows(self, tensor: Tensor) -> Tensor:
        """Gives row i to sample i. A tensor that shares its memory is copied first."""
        is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes and 0 not in tensor.stride()
        tensor = tensor if is_whole and home(tensor) not in self else tensor.clone()
        self[home(tensor)] = _by_row(Layout.of(tensor))
        return tensor

    def copy_of(self, tensor: Tensor | None, owners: Owners) -> Tensor | None:
        if tensor is None or not takes_a_label(tensor):
            return tensor
        tensor = tensor.clone()
        self[home(tensor)] = labelled(owners, Layout.of(tensor))
        return tensor

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether row i comes from no sample but i."""
        rows = apart_from(self.owners(tensor), 0).ravel()
        return bool(((rows == np.arange(len(tensor))) | (rows == NOBODY)).all())
