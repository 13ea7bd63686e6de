"""A worker's old objects are frozen, so that no stray collection of them lands in a timed block."""

import gc
from gc import collect


def settle() -> None:
    collect()
    gc.freeze()


def collect_in_full(generation: int = 2) -> int:
    """In place of `gc.collect`: a collection that the user's code asks for has its real cost."""
    if generation == 2:
        gc.unfreeze()
    return collect(generation)
