"""Two places where the kernel's overlay would surprise a script."""

import builtins
import errno
import os
import shutil
import stat
from contextlib import suppress
from functools import partial
from typing import Any

from gradclock.guard.overlay import MOST_COPIED_BYTES, too_large
from gradclock.guard.redirect import Function, replace_everywhere, through


def _rename(plain: Function, src: Any, dst: Any, **named: Any) -> None:
    """It cannot rename a real folder, or from one overlay to another, so those are copied."""
    try:
        plain(src, dst, **named)
    except OSError as error:
        if error.errno != errno.EXDEV or named:
            raise
        remove = os.rmdir if stat.S_ISDIR(os.lstat(src).st_mode) else os.remove
        with suppress(FileNotFoundError):
            remove(dst)
        shutil.move(src, dst)


def _open(
    since: float, plain: Function, file: Any, mode: str = "r", *more: Any, **named: Any
) -> Any:
    """To update a real file it first copies all of it, which could fill the disk."""
    is_update = "a" in mode or {"r", "+"} <= set(mode)
    if is_update and not isinstance(file, int) and os.path.exists(file):
        status = os.stat(file)
        is_real = stat.S_ISREG(status.st_mode) and status.st_ctime < since
        if is_real and status.st_size > MOST_COPIED_BYTES:
            raise too_large(file)
    return plain(file, mode, *more, **named)


def install(since: float) -> None:
    """A file that was last changed before the time `since` is a real one."""
    handlers: dict[Function, Function] = {
        os.rename: _rename,
        os.replace: _rename,
        builtins.open: partial(_open, since),
    }
    replace_everywhere({plain: through(handler, plain) for plain, handler in handlers.items()})
