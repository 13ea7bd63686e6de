"""Rules for the operators that indices or masks steer.

Each is a reading or a writing of `source[places]`. An index's values are read only where they
decide whose element is taken.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from gradclock.methods.ownership.calls import BY_POSITION, Call, Owned, Rule
from gradclock.methods.ownership.labels import (
    NOBODY,
    SEVERAL,
    Owners,
    joined,
    on_axis,
    pooled,
    small,
)

_Place = int | Callable[[], np.ndarray]  # the axis of the selection that runs along it, or an index


class Selection(NamedTuple):
    places: list[_Place]  # for each axis of the source
    shape: tuple[int, ...]
    steering: Owners  # of the indices
    picked: int | None = None

    def arrays(self, axes: set[int]) -> tuple[np.ndarray, ...]:
        """For a source that has one entry on every other axis."""
        rank, found = len(self.shape), []
        for axis, place in enumerate(self.places):
            if axis not in axes:
                found.append(np.zeros((1,) * rank, int))
            elif isinstance(place, int):
                found.append(on_axis(np.arange(self.shape[place]), place, rank))
            else:
                found.append(place())
        return tuple(found)


def _varying(owners: Owners) -> set[int]:
    return {axis for axis, length in enumerate(small(owners).shape) if length > 1}


def _along(call: Call) -> Selection:
    """As in `gather` and `scatter`."""
    index, places = call["index"], list[_Place](range(call["self"].ndim))
    if places:
        places[call["dim"]] = partial(call.read, index)
    return Selection(places, index.shape, index)


def _advanced(call: Call, indices: list[Owners | None]) -> Selection:
    """As in `source[:, rows, columns]`."""
    source, picked = call["self"], None
    given: list[tuple[Owners, Callable[[], np.ndarray]] | None] = []
    for index in indices:
        if index is None:
            given.append(None)
        elif call.tensor(index).dtype in (torch.bool, torch.uint8):
            chosen = call.read(index).nonzero()
            given += [(index[chosen], row.copy) for row in chosen]
            picked = len(chosen[0]) if (small(index) != NOBODY).any() else picked
        else:
            given.append((index, partial(call.read, index)))
    steered = {axis: entry for axis, entry in enumerate(given) if entry}
    inner = np.broadcast_shapes(*(owners.shape for owners, _ in steered.values()))
    free = [axis for axis in range(source.ndim) if axis not in steered]
    before = min(steered) if max(steered) - min(steered) < len(steered) else 0
    lengths = [source.shape[axis] for axis in free]
    shape = (*lengths[:before], *inner, *lengths[before:])

    def placed(array: np.ndarray) -> np.ndarray:
        after = (1,) * (len(free) - before)
        return array.reshape((1,) * (len(shape) - len(after) - array.ndim) + array.shape + after)

    def values(read: Callable[[], np.ndarray]) -> np.ndarray:
        return placed(read())

    places: dict[int, _Place] = {
        a: i + len(inner) if i >= before else i for i, a in enumerate(free)
    }
    places |= {axis: partial(values, read) for axis, (_, read) in steered.items()}
    steering = placed(joined(*(owners for owners, _ in steered.values())))
    return Selection([places[axis] for axis in range(source.ndim)], shape, steering, picked)


def _whole_slices(call: Call) -> Selection:
    """As in `index_select` and `index_add`."""
    return _advanced(call, [*[None] * (call["dim"] % call["self"].ndim), call["index"]])


def _thins_out(call: Call, at: Selection) -> bool:
    """Whether indices of no sample's leave entries out, where a sample has several in a row."""
    source = small(call["self"])
    if (small(at.steering) != NOBODY).any() or any(t.itemsize == 1 for _, t in call.operands[1:]):
        return False
    return any(
        callable(place := at.places[axis])
        and source.shape[axis] > max(len(np.unique(source)), len(np.unique(place())))
        for axis in _varying(source)
    )


def _taken(call: Call, at: Selection) -> Owned:
    source = call["self"]
    if 0 in at.shape:
        return Owned([], picked=at.picked)
    taken = np.asarray(small(source)[at.arrays(_varying(source))])
    owners = np.broadcast_to(joined(taken, at.steering), at.shape)
    doubt = BY_POSITION if _thins_out(call, at) else ""
    return Owned([owners.reshape(call.shape)], doubt=doubt, picked=at.picked)


def _put(old: Owners, at: Selection, new: Owners, axes: set[int], overwrites: bool) -> Owners:
    lengths = [length if axis in axes else 1 for axis, length in enumerate(old.shape)]
    highest = np.array(np.broadcast_to(small(old), lengths))
    *index, new = np.broadcast_arrays(*at.arrays(axes), new)
    if overwrites:
        highest[tuple(index)] = NOBODY
    unset = np.iinfo(np.int32).max
    lowest = np.where(highest == NOBODY, unset, highest)
    np.maximum.at(highest, tuple(index), new)
    np.minimum.at(lowest, tuple(index), np.where(new == NOBODY, unset, new))
    return np.where((lowest == highest) | (lowest == unset), highest, SEVERAL)


def _written(call: Call, at: Selection, values: Owners | None, overwrites: bool) -> Owners:
    """If the samples stay apart wherever the indices point, they are not read."""
    old = call["self"]
    if 0 in at.shape:
        return old
    new = joined(at.steering, *[] if values is None else [np.broadcast_to(values, at.shape)])
    free = {axis: place for axis, place in enumerate(at.places) if isinstance(place, int)}
    axes = _varying(old) | {axis for axis, place in free.items() if place in _varying(new)}
    found = _put(old, at, new, axes, False)
    if _varying(found) and not (found == SEVERAL).any():
        return found
    covered = {axis for axis, place in free.items() if at.shape[place] == old.shape[axis]}
    return _put(old, at, new, axes | set(range(old.ndim)) - covered, overwrites)


def _scatter(call: Call, overwrites: bool = False) -> Owners:
    values = call.get("src")
    if values is not None:
        values = values[tuple(map(slice, call["index"].shape))]
    return _written(call, _along(call), values, overwrites and "reduce" not in call)


def _index_put(call: Call) -> Owners:
    [*skipped, mask], old, values = call["indices"], call["self"], call["values"]
    is_mask = all(index is None for index in skipped) and call.tensor(mask).dtype == torch.bool
    if is_mask and values.size == 1:
        after = (1,) * (old.ndim - len(skipped) - mask.ndim)
        return joined(old, mask.reshape(mask.shape + after), values)
    at = _advanced(call, call["indices"])
    values = values.reshape(values.shape[max(values.ndim - len(at.shape), 0) :])
    return _written(call, at, values, not call["accumulate"])


def _into_slices(call: Call, overwrites: bool = False) -> Owners:
    values = call.get("source", call.get("value"))
    values = values if isinstance(values, np.ndarray) else None
    return _written(call, _whole_slices(call), values, overwrites)


def _masked_scatter(call: Call) -> Owners:
    owners = np.full(call.shape, NOBODY, np.int32)
    mask = np.broadcast_to(call.read(call["mask"]), call.shape)
    owners[mask] = call["source"].ravel()[: mask.sum()]
    return joined(owners, call["self"], call["mask"])


def _masked_select(call: Call) -> Owned:
    shape = np.broadcast_shapes(call["self"].shape, call["mask"].shape)
    owners = np.broadcast_to(joined(call["self"], call["mask"]), shape)
    return Owned([owners[np.broadcast_to(call.read(call["mask"]), shape)]], picked=call.shape[0])


def _nonzero(call: Call) -> Owned:
    owners = call["self"][tuple(call.read(call.results[0]).T)]
    return Owned([owners.reshape(-1, 1)], picked=len(call.results[0]))


def _repeats(call: Call) -> Owned:
    return Owned([call["repeats"][call.read(call.results[0])]], picked=call.shape[0])


def _sort(call: Call) -> Owned:
    """Sorted along the batch, each value is still its sample's, but its place is not."""
    source = call["self"]
    if not source.ndim or call["dim"] % source.ndim not in _varying(source):
        return Owned([small(source)] * 2)
    together = pooled(source, [call["dim"]])
    if not (together == SEVERAL).any():
        return Owned([together] * 2)
    moved = np.take_along_axis(source, call.read(call.results[1]), call["dim"])
    return Owned([moved] * 2, doubt="sorts the samples")


def _embedding(call: Call) -> Owners:
    table, ids = call["weight"], call["indices"]
    rows = small(table)[call.read(ids)] if 0 in _varying(table) else small(table)[0]
    return joined(rows, ids[..., None])


def _in_turn(owners: Owners, lengths: np.ndarray) -> Owners:
    """Of pieces that lie one after another."""
    filled, found = lengths > 0, np.full(len(lengths), NOBODY, np.int32)
    starts = (lengths.cumsum() - lengths)[filled]
    highest = np.maximum.reduceat(owners, starts)
    lowest = np.minimum.reduceat(
        np.where(owners == NOBODY, highest.repeat(lengths[filled]), owners), starts
    )
    found[filled] = np.where(lowest == highest, highest, SEVERAL)
    return found


def _bags(call: Call) -> Owners:
    factors, ids = call["per_sample_weights"], call["indices"]
    owners = ids if factors is None else np.broadcast_to(joined(ids, factors), ids.shape)
    starts = call.read(call["offsets"])[: call.shape[0]]
    bags = _in_turn(owners, np.diff(starts, append=len(ids)))
    return joined(bags[:, None], pooled(call["weight"], [0]))


def _bincount(call: Call) -> Owned:
    bins, [width] = call.read(call["self"]), call.shape
    owners = np.broadcast_to(joined(*call.owners), bins.shape)
    found = _in_turn(owners[bins.argsort()], np.bincount(bins, minlength=width))
    return Owned(
        [found], doubt="counts up to the largest value" if width > call["minlength"] else ""
    )


def _alignment(call: Call) -> Owners:
    """The CTC loss of each sequence."""
    targets, lengths = call["targets"], call["target_lengths"]
    given = [n for n in (call["input_lengths"], lengths) if isinstance(n, np.ndarray)]
    if targets.ndim == 1:
        counts = call.read(lengths) if isinstance(lengths, np.ndarray) else np.array(lengths)
        targets = _in_turn(targets[: counts.sum()], counts)[:, None]
    return joined(pooled(call["log_probs"], [0, 2]).ravel(), pooled(targets, [1]).ravel(), *given)


def _pack(call: Call) -> Owned:
    steps = call["input"].swapaxes(0, 1) if call["batch_first"] else call["input"]
    present = np.arange(steps.shape[1]) < call.read(call.results[1])[:, None]
    rows = pooled(steps, range(2, steps.ndim))
    rows = np.broadcast_to(rows, steps.shape[:2] + rows.shape[2:])
    return Owned([rows[: len(present)][present]], doubt="packs the samples by their lengths")


RULES: dict[str, Rule] = {
    "gather": lambda call: _taken(call, _along(call)),
    "index_select": lambda call: _taken(call, _whole_slices(call)),
    **dict.fromkeys(
        ("index", "_unsafe_index"), lambda call: _taken(call, _advanced(call, call["indices"]))
    ),
    "scatter": partial(_scatter, overwrites=True),
    **dict.fromkeys(("scatter_add", "scatter_reduce"), _scatter),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), _index_put),
    **dict.fromkeys(("index_add", "index_reduce", "index_fill"), _into_slices),
    "index_copy": partial(_into_slices, overwrites=True),
    "masked_scatter": _masked_scatter,
    "masked_select": _masked_select,
    "nonzero": _nonzero,
    "bincount": _bincount,
    "repeat_interleave": _repeats,
    **dict.fromkeys(("sort", "topk"), _sort),
    "embedding": _embedding,
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss"), _alignment),
    "_pack_padded_sequence": _pack,
}
