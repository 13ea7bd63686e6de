"""Reusing the memory of large CPU results, whose page faults cost more than their arithmetic."""

import weakref

import torch
from torch import Tensor

from gradclock.methods.layerwise.shares import can_read

_SMALL = 1 << 18  # below this many bytes, malloc reuses memory well enough


class Pool:
    """A block returns to the pool only when no tensor or slice over it is left."""

    def __init__(self) -> None:
        self.spare: dict[str, Tensor] = {}

    def held_bytes(self) -> int:
        return sum(block.nbytes for block in self.spare.values())

    def lease(self, key: str, rows: int, like: Tensor) -> Tensor | None:
        """An empty tensor of shape (rows, *like.shape), or None where pooling would not help."""
        size = rows * like.nbytes
        if size < _SMALL or not can_read(like):
            return None
        block = self.spare.pop(key, None)
        if block is None or len(block) < size:
            block = torch.empty(size, dtype=torch.uint8, device="cpu")
        lease = block.numpy()[:size]  # the new tensor's storage keeps this array alive
        weakref.finalize(lease, self.spare.__setitem__, key, block).atexit = False
        return torch.from_numpy(lease).view(like.dtype).view(rows, *like.shape)
