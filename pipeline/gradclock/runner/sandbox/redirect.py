"""Python's own file functions, made to go through an overlay."""

import builtins
import errno
import gc
import io
import os
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from gradclock.runner.sandbox.overlay import KNOWINGLY, WRITES, Overlay, path_of

Function = Callable[..., Any]
_BENEATH_US = "posix", "_io"  # importing and `open` itself are built on these
_INDEXED: dict[int, dict[str, Any]] = {}  # modules' namespaces, by id
_HOLDERS = defaultdict[int, list[tuple[dict[str, Any], str]]](list)  # by a function's id


class _Inside(threading.local):
    overlay = False  # the overlay's own calls are for the real files


_inside = _Inside()


@contextmanager
def for_real() -> Iterator[None]:
    before, _inside.overlay = _inside.overlay, True
    try:
        yield
    finally:
        _inside.overlay = before


def _namespaces() -> list[dict[str, Any]]:
    modules = (m for name, m in list(sys.modules.items()) if name not in _BENEATH_US)
    return [object.__getattribute__(m, "__dict__") for m in modules if isinstance(m, ModuleType)]


def index_modules() -> None:
    """Before a fork. Reading every module afterwards would copy most of the parent's memory."""
    for names in _namespaces():
        _INDEXED[id(names)] = names
        for name, value in names.items():
            if type(value) in (FunctionType, BuiltinFunctionType):
                _HOLDERS[id(value)].append((names, name))


def replace_everywhere(replacements: dict[Function, Function]) -> None:
    """Also where a module has already taken the function under a name of its own."""
    by_id = {id(old): new for old, new in replacements.items()}
    places = [place for key in by_id for place in _HOLDERS[key]]
    places += [(names, k) for names in _namespaces() if id(names) not in _INDEXED for k in [*names]]
    for names, name in places:
        if new := by_id.get(id(names.get(name))):
            names[name] = new
            _HOLDERS[id(new)].append((names, name))


def _replace_in_tables(replacements: dict[Function, Function]) -> None:
    """Also in any other dict, such as NumPy's table of functions that open a file."""
    by_id = {id(old): new for old, new in replacements.items()}
    gc.unfreeze()
    for table in gc.get_referrers(*replacements):
        if type(table) is dict and table.get("__name__") not in _BENEATH_US:
            table.update({k: by_id[id(v)] for k, v in list(table.items()) if id(v) in by_id})
    gc.freeze()


class _Entry:
    """A folder's entry, under the path that the script asked for. `place` is its whole path."""

    def __init__(self, entry: os.DirEntry[str], folder: Any, place: str) -> None:
        self.name, self.place, self.inode = entry.name, Path(place, entry.name), entry.inode
        start = "" if isinstance(folder, int) else os.fsdecode(folder or ".")
        self.path = os.path.join(start, entry.name)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.place, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return self.place.is_symlink()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self.place.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self.place.is_file() and (follow_symlinks or not self.is_symlink())

    def is_junction(self) -> bool:
        return False

    def __fspath__(self) -> str:
        return self.path


class _Listing(Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self.entries)

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


class Redirect:
    """Each method takes the plain function, and then its arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay, self.has_moved_in = overlay, overlay.may_differ(os.getcwd())

    def path(self, given: Any, folder: int | None = None, follow: bool = True) -> str:
        base = "" if folder is None else path_of(folder)
        return self.overlay.resolved(os.path.join(base, os.fsdecode(given)), follow)

    def reading(self, given: Any, folder: int | None = None, follow: bool = True) -> Any:
        if not isinstance(given, str | bytes | os.PathLike) or not (text := os.fsdecode(given)):
            return given
        is_elsewhere = folder is not None or (self.has_moved_in and not os.path.isabs(text))
        if not (is_elsewhere or self.overlay.may_differ(text)):
            return given
        return self.overlay.shown(self.path(given, folder, follow))

    def writing(self, given: Any, keep: bool, folder: int | None = None) -> Any:
        if not isinstance(given, str | bytes | os.PathLike):
            return given
        return self.overlay.writable(self.path(given, folder), keep)

    def _opening(self, given: Any, flags: int, folder: int | None = None) -> Any:
        if isinstance(given, int) or not flags & WRITES:
            return self.reading(given, folder)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return self.overlay.new(self.path(given, folder, follow=False))
        return self.writing(given, not flags & os.O_TRUNC, folder)

    def open(self, plain: Function, file: Any, mode: str = "r", *more: Any, **named: Any) -> Any:
        if named.get("opener"):  # which calls `os.open`, on a path of its own
            _inside.overlay = False
            return plain(file, mode, *more, **named)
        kinds = {"w": os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL, "+": os.O_RDWR}
        flags = sum(kinds.get(letter, 0) for letter in mode)
        return plain(self._opening(file, flags), mode, *more, **named)

    def os_open(self, plain: Function, path: Any, flags: int, *more: Any, **named: Any) -> Any:
        place = self._opening(path, flags, named.pop("dir_fd", None))
        if not flags & WRITES and os.path.isdir(place):
            place = KNOWINGLY + os.path.abspath(os.fsdecode(place))
        return plain(place, flags, *more, **named)

    def look(self, follow: bool, plain: Function, path: Any, *more: Any, **named: Any) -> Any:
        follow = named.get("follow_symlinks", follow)
        return plain(self.reading(path, named.get("dir_fd"), follow), *more, **named)

    def alter(self, plain: Function, path: Any, *more: Any, **named: Any) -> Any:
        if not named.get("follow_symlinks", True) and os.path.islink(
            self.reading(path, None, False)
        ):
            return None  # a link's own mode and dates matter to nobody
        return plain(self.writing(path, True, named.pop("dir_fd", None)), *more, **named)

    def mkdir(self, plain: Function, path: Any, *more: Any, **named: Any) -> None:
        plain(self.overlay.new(self.path(path, named.pop("dir_fd", None), False)), *more, **named)

    def symlink(self, plain: Function, src: Any, dst: Any, *_: Any, **named: Any) -> None:
        plain(src, self.overlay.new(self.path(dst, named.get("dir_fd"), False)))

    def link(self, plain: Function, src: Any, dst: Any, **named: Any) -> None:
        """To a copy, as writing through a hard link would change the original."""
        plain(self.writing(src, keep=True), self.overlay.new(self.path(dst, follow=False)))

    def remove(self, plain: Function, path: Any, *, dir_fd: int | None = None) -> None:
        shown = self.overlay.shown(found := self.path(path, dir_fd, follow=False))
        is_folder = os.path.isdir(shown) and not os.path.islink(shown)
        if is_folder != (plain.__name__ == "rmdir") and os.path.lexists(shown):
            code = errno.EISDIR if is_folder else errno.ENOTDIR
            raise OSError(code, os.strerror(code), path)
        if is_folder and self.overlay.entries(found):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self.overlay.remove(found)

    def rmtree(self, plain: Function, path: Any, *more: Any, **named: Any) -> None:
        found = self.path(path, named.get("dir_fd"), follow=False)
        if os.path.isdir(self.overlay.shown(found)):
            self.overlay.remove(found)
        else:
            plain(self.overlay.shown(found), *more, **named)  # for its way of failing

    def rename(self, plain: Function, src: Any, dst: Any, **named: Any) -> None:
        source = self.path(src, named.get("src_dir_fd"), follow=False)
        target = self.path(dst, named.get("dst_dir_fd"), follow=False)
        if self.overlay.is_free(source) and self.overlay.is_free(target):
            plain(source, target)
        else:
            self.overlay.move(source, target)

    def _folder(self, given: Any) -> str:
        return self.path(".", given) if isinstance(given, int) else self.path(given or ".")

    def scandir(self, plain: Function, path: Any = ".") -> Any:
        folder = self._folder(path)
        return _Listing([_Entry(entry, path, folder) for entry in self.overlay.entries(folder)])

    def listdir(self, plain: Function, path: Any = ".") -> Any:
        names = [entry.name for entry in self.overlay.entries(self._folder(path))]
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names

    def chdir(self, plain: Function, path: Any) -> None:
        """Relative paths then say nothing of whether they were changed."""
        self.has_moved_in = True
        plain(self.reading(path))


def through(handler: Function, plain: Function) -> Function:
    @wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _inside.overlay:
            return plain(*args, **kwargs)
        with for_real():
            return handler(plain, *args, **kwargs)

    return partial(call)  # like a built-in function, it is no method when a class holds it


def _redirect_imports(overlay: Overlay) -> None:
    """Let the script import code that it wrote. Python lists a folder again if its date changes."""

    def status(path: str) -> os.stat_result:
        twin = overlay.root + os.path.abspath(path)
        with for_real():
            if os.path.isdir(twin) and os.path.isdir(path):
                return os.stat(twin)
        return os.stat(path)

    importer = vars(sys.modules["importlib._bootstrap_external"])
    files = SimpleNamespace(**vars(importer["_io"]) | vars(io))
    importer.update(_os=os, _io=files, _path_stat=status)


def install(overlay: Overlay) -> Redirect:
    redirect = Redirect(overlay)
    handlers: dict[tuple[Function, ...], Function] = {
        (builtins.open,): redirect.open,
        (os.open,): redirect.os_open,
        (io.open_code,): partial(redirect.look, True),
        (os.stat, os.statvfs, os.access): partial(redirect.look, True),
        (os.lstat, os.readlink): partial(redirect.look, False),
        (os.truncate, os.chmod, os.chown, os.utime): redirect.alter,
        (os.mkdir,): redirect.mkdir,
        (os.symlink,): redirect.symlink,
        (os.link,): redirect.link,
        (os.remove, os.unlink, os.rmdir): redirect.remove,
        (shutil.rmtree,): redirect.rmtree,
        (os.rename, os.replace): redirect.rename,
        (os.scandir,): redirect.scandir,
        (os.listdir,): redirect.listdir,
        (os.chdir,): redirect.chdir,
    }
    if sys.platform == "linux":
        handlers[os.listxattr, os.getxattr] = partial(redirect.look, True)
        handlers[os.setxattr, os.removexattr] = redirect.alter
    replacements = {f: through(handler, f) for some, handler in handlers.items() for f in some}
    _replace_in_tables(replacements)
    _redirect_imports(overlay)
    for able in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_effective_ids):
        able.update(new for old, new in replacements.items() if old in set(able))
    return redirect
