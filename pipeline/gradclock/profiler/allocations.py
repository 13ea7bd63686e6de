"""Having `tracemalloc` count the memory of Python and NumPy."""

import time
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager

_FOR_OTHER_THREADS_S = 0.02


@contextmanager
def tracing_python(frames: int = 1) -> Iterator[None]:
    """A trace that the script has begun goes on afterwards."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start(frames)
    try:
        yield
    finally:
        if not was_tracing:
            # CPython crashes if tracing stops while a native thread, such as gloo's, waits for the
            # GIL in the middle of an allocation. So those get it first.
            time.sleep(_FOR_OTHER_THREADS_S)
            tracemalloc.stop()
