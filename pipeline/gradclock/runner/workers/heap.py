"""A worker's heap, set so that what one case allocates does not land in another's time."""

import ctypes
import gc
import os
import random
import sys
from gc import collect

# Where glibc's thresholds end up in a long-running program, and their numbers for `mallopt`.
THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 64 << 20}
_PARAMETERS = {"MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_TRIM_THRESHOLD_": -1}


def fix_thresholds() -> None:
    """Those that the user has not set."""
    for name in THRESHOLDS.keys() - os.environ.keys() if sys.platform == "linux" else ():
        ctypes.CDLL(None).mallopt(_PARAMETERS[name], THRESHOLDS[name])


def shuffle() -> None:
    """Leave random gaps in the heap, or all forks would share one layout, and its luck.

    Whether glibc hands memory back after each step can hang on where one small block lies.
    """
    libc, draw = ctypes.CDLL(None), random.Random()
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks = [libc.malloc(int(2 ** draw.uniform(4, 14))) for _ in range(draw.randrange(2000))]
    for block in draw.sample(blocks, draw.randint(0, len(blocks))):
        libc.free(block)


def settle() -> None:
    """Freeze the old objects, so that no stray collection of them lands in a timed block."""
    collect()
    gc.freeze()


def collect_in_full(generation: int = 2) -> int:
    """In place of `gc.collect`: a collection that the user's code asks for has its real cost."""
    if generation == 2:
        gc.unfreeze()
    return collect(generation)
