"""Sorting what a saved file holds into tensors, and a table of its other values."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclock.runner.training.saved import formats, graphs
from gradclock.runner.training.saved.columns import ROW, Cell, Key, Table, column_of, without_noise
from gradclock.runner.training.saved.formats import Inert
from gradclock.runner.training.state import stride
from gradclock.torch_ext import private

_DEEPEST = 40  # containers within containers. Each level of a pickled model takes two.
_SAMPLED = 20_000  # items of one container
_LONGEST_LIST = 32  # numbers. A longer one is taken as an array.
_WHOLE = torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64
_GENERATORS = {("uint8", 5056), ("uint8", 16), ("uint32", 624)}  # torch's, CUDA's and NumPy's state
_PYTHONS_GENERATOR = 625  # whole numbers in a tuple


class Checkpoint(NamedTuple):
    tensors: dict[Key, Tensor]
    table: Table
    operators: list[str]  # of an exported graph


def _opened(value: Any) -> Any:
    """A model's state dict, or another object's attributes."""
    if not isinstance(value, Inert):
        return value
    if not (members := private.pickled_members(value.contents)):
        return value.contents
    tensors, children = members
    inner = ((name, _opened(child) or {}) for name, child in children.items())
    return tensors | {f"{name}.{key}": t for name, state in inner for key, t in state.items()}


def _is_numbering(value: Any) -> bool:
    """Whether it gives names the numbers from 0 on, as a table of classes does."""
    is_table = isinstance(value, dict) and all(type(item) is int for item in value.values())
    return is_table and len(value) > 1 and sorted(value.values()) == [*range(len(value))]


def _as_array(value: Any) -> Any:
    """If it is a tensor of whole numbers, or a long list of numbers, as `tolist()` gives."""
    if type(value) is Tensor and value.dtype in _WHOLE and value.layout == torch.strided:
        return value.numpy()
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(value, list) and isinstance(first, int | float):
        with suppress(ValueError):  # it is ragged
            if (array := np.array(value)).size > _LONGEST_LIST and array.dtype.kind in "fib":
                return array
    return value


def _of_array(array: np.ndarray, key: Key) -> Iterator[tuple[Key, Tensor | Cell]]:
    """Measures and quantized weights are tensors. Labels are sampled, and have a checksum."""
    if array.dtype.kind == "f" or array.dtype == np.int8:
        yield key, torch.from_numpy(array)
    elif not array.ndim:
        yield from _leaves(array.item(), key, {})
    elif (array.dtype.name, array.size) not in _GENERATORS:
        rows = array.ravel()[:: stride(array.size, _SAMPLED)].tolist()
        yield from _leaves(dict(enumerate(rows)), key, {})
        if row_shape := array.squeeze().shape[1:]:
            yield (*key, "shape"), str(row_shape)
        if len(rows) < array.size and array.dtype.kind in "iub":
            yield (*key, ROW), zlib.crc32(np.ascontiguousarray(array, np.int64).data)


def _leaves(value: Any, key: Key, seen: dict[int, Any]) -> Iterator[tuple[Key, Tensor | Cell]]:
    value = _as_array(value)
    if isinstance(value, np.ndarray):
        yield from _of_array(value, key)
    elif isinstance(value, str | bytes):
        yield key, without_noise(value) if isinstance(value, str) else value.hex()
    elif isinstance(value, Tensor | int | float):
        yield key, value
    elif _is_numbering(value):
        yield from (((*key, str(number)), str(name)) for name, number in value.items())
    elif id(value) not in seen and len(key) < _DEEPEST:
        seen[id(value)] = value  # kept, so that no other object gets its id
        for name, item in _items(value):
            yield from _leaves(item, (*key, str(name)), seen)


def _items(value: Any) -> list[tuple[Any, Any]]:
    """Of a container or an object. A whole model has settings beside its state, as its mode."""
    opened, settings = _opened(value), []
    if isinstance(value, Inert) and opened is not value.contents:
        settings = [each for each in value.contents.items() if isinstance(each[1], int | float)]
    if isinstance(opened, tuple) and len(opened) == _PYTHONS_GENERATOR:
        return []
    if isinstance(opened, list | tuple):
        opened = dict(enumerate(opened))
    items = list(opened.items()) if isinstance(opened, Mapping) else []
    return settings + items[:: stride(len(items), _SAMPLED)]


def _table(cells: Mapping[Key, Cell]) -> Table:
    """The order of a mapping's keys does not matter."""
    table = defaultdict[Key, list[Cell]](list)
    for key in sorted(cells, key=lambda key: [(len(part), part) for part in key]):
        table[column_of(key)].append(cells[key])
    return dict(table)


def read(file: Path, copy: Path) -> Checkpoint:
    """Nothing if it is damaged, or of another format.

    Tensors are mapped from `copy`, as a thread that rewrote a mapped file would crash this process.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = formats.load(file, copy)
            values, operators = loaded if isinstance(loaded, graphs.Graph) else (loaded, [])
            leaves = dict(_leaves(values, (), {}))
    except Exception:  # each library has its own, as for a file that a thread is still writing
        return Checkpoint({}, {}, [])
    finally:
        copy.unlink(missing_ok=True)
    tensors = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, Tensor)}
    cells = {key: leaf for key, leaf in leaves.items() if not isinstance(leaf, Tensor)}
    return Checkpoint(tensors, _table(cells), operators)
