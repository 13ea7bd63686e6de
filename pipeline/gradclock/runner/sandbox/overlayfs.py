"""Two places where the kernel's overlay would surprise a script."""

import builtins
import errno
import os
import shutil
import stat
from contextlib import suppress
from functools import partial
from typing import Any

from gradclock.runner.sandbox.overlay import absolute, require_copyable
from gradclock.runner.sandbox.redirect import Function, replace_everywhere, through


def _move_folder(rename: Function, source: str, target: str) -> None:
    """Entry by entry, so that a file that is open goes on being the same file."""
    with suppress(FileNotFoundError):
        os.rmdir(target)
    os.mkdir(target)
    for name in os.listdir(source):
        _rename(rename, os.path.join(source, name), os.path.join(target, name))
    shutil.copystat(source, target)
    if os.path.samefile(source, os.curdir):
        os.chdir(target)
    os.rmdir(source)


def _rename(
    plain: Function, src: Any, dst: Any, src_dir_fd: Any = None, dst_dir_fd: Any = None
) -> None:
    """The kernel cannot rename a real folder, or from one overlay to another."""
    try:
        plain(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        source, target = absolute(src, src_dir_fd), absolute(dst, dst_dir_fd)
        if stat.S_ISDIR(os.lstat(source).st_mode):
            _move_folder(plain, source, target)
        else:
            with suppress(FileNotFoundError):
                os.remove(target)
            shutil.move(source, target)


def _open(
    since: float, plain: Function, file: Any, mode: str = "r", *more: Any, **named: Any
) -> Any:
    """To update a real file, the kernel first copies it."""
    is_update = "a" in mode or {"r", "+"} <= set(mode)
    if is_update and not isinstance(file, int) and os.path.exists(file):
        status = os.stat(file)
        is_real = stat.S_ISREG(status.st_mode) and status.st_ctime < since
        if is_real:
            require_copyable(os.path.realpath(os.fsdecode(file)), follows_open_files=True)
    return plain(file, mode, *more, **named)


def install(since: float) -> None:
    """A file that was last changed before the time `since` is a real one."""
    handlers: dict[Function, Function] = {
        os.rename: _rename,
        os.replace: _rename,
        builtins.open: partial(_open, since),
    }
    replace_everywhere({plain: through(handler, plain) for plain, handler in handlers.items()})
