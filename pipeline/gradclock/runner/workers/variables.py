"""The environment variables that torch reads as it loads, which is before a script can set them."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gradclock.torch_ext.patching import around

# Read by native code, where no read can be seen.
NATIVE = ["OMP_PLACES", "OMP_PROC_BIND", "OMP_WAIT_POLICY", "GOMP_CPU_AFFINITY", "GOMP_SPINCOUNT"]
NATIVE += ["PYTORCH_ENABLE_MPS_FALLBACK"] if sys.platform == "darwin" else []
_TORCHS = re.compile("TORCH|INDUCTOR")
_HARMLESS = re.compile("LOGS|VERBOSE|CACHE_DIR")  # they only print, or are read again on each use

at_load: dict[str, str | None] = {}  # the value that torch saw


def asker(frame: FrameType) -> FrameType:
    """The first frame from this one outwards that is not part of `os.environ`."""
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame


@contextmanager
def noting_reads() -> Iterator[None]:
    """Fill `at_load` while torch is imported."""
    given = dict(os.environ)
    at_load.update({name: given.get(name) for name in NATIVE})

    def read(plain: Any, table: Any, name: Any) -> Any:
        module = asker(sys._getframe(2)).f_globals.get("__name__", "")
        is_torchs = module.partition(".")[0] == "torch" and _TORCHS.search(str(name))
        if is_torchs and not _HARMLESS.search(str(name)):
            at_load[name] = given.get(name)
        return plain(table, name)

    with around(type(os.environ), "__getitem__", read):
        yield
