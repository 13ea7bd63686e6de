"""Tensors whose size depends on values, as after a mask: the samples have unequal parts of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradclock.pickling import name_of
from gradclock.workloads import batch

_POSITIONS = {torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere}
_SELECTS = {torch.masked_select, Tensor.masked_select}
_UNIQUES = {torch.unique, Tensor.unique, torch.unique_consecutive, Tensor.unique_consecutive}
SOURCES = _POSITIONS | _SELECTS | _UNIQUES | {Tensor.__getitem__, torch.where, torch.cat}
_PUTS = "index_add", "index_put", "index_copy", "scatter", "masked_scatter"


def spread(rows: Tensor, mask: Tensor) -> Tensor:
    """Each row's sum in the place that it was picked from, and zero elsewhere."""
    rows = rows.flatten(1).sum(1) if rows.dim() > 1 else rows
    return rows.new_zeros(mask.shape).masked_scatter(mask, rows)


def _sizing(func: Any, args: tuple, kwargs: dict) -> Any:
    """The arguments that size the result. An expert's tokens are whole again once put back."""
    if name_of(func).startswith(_PUTS):
        return args[:1]
    if func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype != torch.bool:
        return args[1]
    return () if func is F.embedding_bag else (args, kwargs)


class Picked:
    def __init__(self, size: int) -> None:
        self.size = size
        self.known: dict[int, tuple[Tensor, Tensor | None]] = {}  # with the mask of its rows

    def __contains__(self, value: object) -> bool:
        return id(value) in self.known

    def mask_in(self, args: tuple) -> Tensor | None:
        """The mask that picked the first argument's rows, if one did."""
        return self.known[id(args[0])][1] if args and args[0] in self else None

    def _masks(self, func: Any, args: tuple, kwargs: dict) -> list[Tensor | None]:
        """Empty if this call picks nothing. None stands for a choice that no mask describes."""
        if func is Tensor.__getitem__:
            parts = args[1] if type(args[1]) is tuple else args[1:]
            masks = [p for p in parts if isinstance(p, Tensor) and p.dtype == torch.bool]
            return [m if m is parts[0] and len(masks) == 1 else None for m in masks]
        if func in _POSITIONS or (func is torch.where and len(args) == 1):
            return [args[0] != 0]
        if func in _SELECTS:
            return [args[1] if len(args) > 1 and args[1].shape == args[0].shape else None]
        if func is torch.cat and not any((*args[1:], kwargs.get("dim"))):  # a piece of each sample
            return [None] * (len(args[0]) == self.size and len(set(map(len, args[0]))) > 1)
        return [None] * (func in _UNIQUES)

    def follow(self, func: Any, args: tuple, kwargs: dict, result: Any) -> bool:
        """Returns whether the result is, or comes from, such a tensor."""
        masks = self._masks(func, args, kwargs) if func in SOURCES and args else []
        sizing = batch.tensors(_sizing(func, args, kwargs)) if self.known else ()
        sources = [self.known[id(t)] for t in sizing if t in self]
        if not (masks or sources):
            return False
        for t in batch.tensors(result)[: 1 if func in _UNIQUES else None]:
            if t.dim() and not sources:
                self.known[id(t)] = t, masks[0]
            elif t.dim():
                keeps_rows = not masks and all(len(source) == len(t) for source, _ in sources)
                self.known[id(t)] = t, sources[0][1] if keeps_rows else None
        return True
