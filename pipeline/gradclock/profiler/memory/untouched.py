"""Arrays and tensors on the host that are allocated, and take memory only as they are written."""

import ctypes
import mmap
from collections import Counter

import numpy as np

from gradclock.profiler.memory.census import Census, name_of

_LEAST_BYTES = 1 << 20


def _untouched(address: int, nbytes: int) -> int:
    start = address - address % mmap.PAGESIZE
    pages = np.ones(nbytes // mmap.PAGESIZE, np.uint8)
    length = ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    ctypes.CDLL(None).mincore(ctypes.c_void_p(start), length, ctypes.c_void_p(pages.ctypes.data))
    return int(np.count_nonzero(pages & 1 == 0)) * mmap.PAGESIZE


def by_keeper(census: Census) -> Counter[str]:
    """The bytes that are not yet resident."""
    found = Counter[str]()
    for piece in census.pieces.values():
        if piece.kind == "cpu" and piece.nbytes >= _LEAST_BYTES:
            is_array = isinstance(piece.memory, np.ndarray)
            address = piece.memory.ctypes.data if is_array else piece.memory.data_ptr()
            found[name_of(piece.path)] += round(piece.weight * _untouched(address, piece.nbytes))
    return +found
