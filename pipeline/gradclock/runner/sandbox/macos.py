"""macOS's sandbox, by which a process gives up the right to write, for its children too."""

import ctypes
import json
from collections.abc import Iterable
from pathlib import Path


def allow_writing_only(folders: Iterable[Path]) -> None:
    """Raises OSError if the system refuses."""
    places = " ".join(f"(subpath {json.dumps(str(f), ensure_ascii=False)})" for f in folders)
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {places})"
    reason = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(reason)):
        raise OSError(reason.value)
