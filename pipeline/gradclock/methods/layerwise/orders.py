"""Signs that a model moves its samples about, as when it sorts or packs them by length."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradclock.torch_private import packing

_SORTS = {torch.sort, Tensor.sort, torch.argsort, Tensor.argsort}
MOVERS = _SORTS | {Tensor.__getitem__, torch.index_select, Tensor.index_select, packing()}


def orders_in(func: Any, args: tuple, result: Any, size: int) -> list[Tensor]:
    """What steers the call and has an integer for each sample: an order, or lengths."""
    given = (result,) if func in _SORTS else args[1:]
    found = []
    for part in (part for arg in given for part in (arg if isinstance(arg, tuple) else [arg])):
        part = part.tolist() if isinstance(part, np.ndarray) else part
        if isinstance(part, list) and all(isinstance(n, int | np.integer) for n in part):
            part = torch.tensor(part, device="cpu")
        is_row = isinstance(part, Tensor) and part.shape == (size,)
        if is_row and part.dtype in (torch.int32, torch.int64):
            found.append(part)
    return found


def disturbed(orders: list[Tensor]) -> list[int]:
    """Which fall somewhere. The others left the samples in place, or were equal lengths."""
    return [i for i, order in enumerate(orders) if (order.diff() < 0).any()]
