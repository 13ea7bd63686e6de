"""Calling Linux's C library, for what Python's `os` lacks."""

import ctypes
import os

_NO_NEW_PRIVILEGES = 38
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Call a C function by name. Raises OSError if it fails."""
    result = getattr(_libc, function)(
        *(ctypes.c_long(given) if isinstance(given, int) else given for given in arguments)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def forgo_privileges() -> None:
    """Stop setuid programs from gaining rights. A process must, before it can restrict itself."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
