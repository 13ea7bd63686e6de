"""A view of the files in which every change lands in a scratch folder, and is read back from it."""

import errno
import fcntl
import hashlib
import mmap
import os
import shutil
import stat
import sys
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

MOST_COPIED_BYTES = 1 << 30
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
KNOWINGLY = "/./."  # put before a path, it tells the watcher that the real file is meant
_SLOTS = 1 << 20


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def path_of(descriptor: int) -> str:
    """Of an open file or folder."""
    if sys.platform == "darwin":  # which has no /proc
        found = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
        return os.fsdecode(found.partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def absolute(given: str | bytes | os.PathLike, folder: int | None) -> str:
    """A path that is relative to the working folder, or to the one with this descriptor."""
    start = os.getcwd() if folder is None else path_of(folder)
    return os.path.normpath(os.path.join(start, os.fsdecode(given)))


def _is_in_use(path: str, follows_open_files: bool) -> bool:
    if sys.platform != "linux":
        return False
    is_open = any(os.path.realpath(link) == path for link in Path("/proc/self/fd").iterdir())
    is_mapped = os.fsencode(f" {path}\n") in Path("/proc/self/maps").read_bytes()
    return is_mapped or (is_open and not follows_open_files)


def require_copyable(path: str, follows_open_files: bool) -> None:
    """Refuse to update a copy that could fill the disk, or that a reader would not see."""
    if os.path.getsize(path) > MOST_COPIED_BYTES:
        reason = "gradclock would have to copy over 1 GiB to keep it safe. Open it read-only"
    elif _is_in_use(path, follows_open_files):
        reason = "gradclock would update a copy, but the file is open already. Close it first"
    else:
        return
    raise PermissionError(errno.EACCES, reason, path)


class Overlay:
    """Paths are absolute, with no link in their folders. Nothing under `free` is redirected.

    A path's **twin** is the same path under `root`. A removed path is only marked as gone. All of
    this is kept in `folder`, so processes that share it see each other's changes.
    """

    def __init__(self, folder: Path, free: Sequence[Path]) -> None:
        self.root, self.free = str(folder / "files"), tuple(f"{each}/" for each in free)
        self.gone = folder / "gone"
        os.makedirs(self.root, exist_ok=True)
        self.gone.mkdir(exist_ok=True)
        with (folder / "names").open("a+b") as file:
            file.truncate(_SLOTS)
            # A Bloom filter of the last parts of all the paths that were changed.
            self.names = mmap.mmap(file.fileno(), _SLOTS)

    def _note(self, path: str) -> None:
        self.names[zlib.crc32(os.fsencode(os.path.basename(path))) % _SLOTS] = 1

    def _is_noted(self, name: str) -> bool:
        return bool(self.names[zlib.crc32(os.fsencode(name)) % _SLOTS])

    def _mark_of(self, path: str) -> Path:
        return self.gone / hashlib.sha256(os.fsencode(path)).hexdigest()

    def _is_gone(self, path: str) -> bool:
        return self._is_noted(os.path.basename(path)) and self._mark_of(path).exists()

    def may_differ(self, path: str) -> bool:
        """A quick test, so that reading a dataset costs what it did."""
        return ".." in path or any(map(self._is_noted, path.split("/"))) or os.path.islink(path)

    def is_changed(self, path: str) -> bool:
        """Whether the real file, or the real folder's list of entries, is out of date."""
        if self.is_free(path) or not os.path.isdir(self.shown(path)):
            return self.shown(path) != path and (
                os.path.lexists(path) or os.path.lexists(self.shown(path))
            )
        if self.shown(path) != path:
            return True
        return {entry.name for entry in self.entries(path)} != set(os.listdir(path))

    def resolved(self, path: str, follow: bool) -> str:
        """With `follow`, a link in the last part is followed too."""
        path = os.path.join(os.getcwd(), path).removeprefix(self.root).rstrip("/") or "/"
        for _ in range(40):
            folder, name = os.path.split(path)
            folder = self.resolved(folder, True) if folder != "/" else folder
            path = os.path.normpath(os.path.join(folder, name))
            if not (follow and os.path.islink(self.shown(path))):
                return path
            if path.startswith(("/proc/", "/dev/fd/", "/dev/std")):
                return path  # a pipe has no path to follow
            target = os.path.join(folder, os.readlink(self.shown(path)))
            path = target.removeprefix(self.root).rstrip("/") or "/"
        raise _error(errno.ELOOP, path)

    def is_free(self, path: str) -> bool:
        is_special = path.startswith(("/dev/", "/proc/")) and not os.path.isfile(path)
        is_stream = path.startswith(("/proc/", "/dev/fd/", "/dev/std"))
        is_device = is_special and not path.startswith("/dev/shm/")
        return is_stream or is_device or f"{path}/".startswith(self.free)

    def _is_real(self, path: str) -> bool:
        is_gone = any(map(self._is_gone, [path, *map(str, Path(path).parents)]))
        return not is_gone and os.path.lexists(path)

    def shown(self, path: str) -> str:
        """Where to read it."""
        twin = self.root + path
        is_changed = os.path.lexists(twin) and not (os.path.isdir(twin) and os.path.isdir(path))
        return path if self.is_free(path) or (self._is_real(path) and not is_changed) else twin

    def writable(self, path: str, keep: bool) -> str:
        """Where to write it. With `keep`, its content so far is there."""
        if self.is_free(path):
            return path
        twin = self.root + path
        if not os.path.isdir(self.shown(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(twin), exist_ok=True)
        self._note(path)
        if self.shown(path) == path and os.path.isdir(path):
            os.makedirs(twin, exist_ok=True)
        elif self.shown(path) == path and keep:
            require_copyable(path, follows_open_files=False)
            self._copy(path, twin)
        elif self.shown(path) == path:
            Path(twin).touch()
        return twin

    def _copy(self, path: str, twin: str) -> None:
        """The twin appears whole, and another process's copy is not replaced."""
        draft = self.gone.with_name(f"draft-{uuid.uuid4().hex}")
        shutil.copy2(KNOWINGLY + path, draft)
        with suppress(FileExistsError):
            os.link(draft, twin)
        draft.unlink()

    def new(self, path: str) -> str:
        """Where to make what must not exist yet."""
        if os.path.lexists(self.shown(path)):
            raise _error(errno.EEXIST, path)
        return self.writable(path, keep=False)

    def entries(self, path: str) -> list[os.DirEntry[str]]:
        found = {entry.name: entry for entry in os.scandir(KNOWINGLY + self.shown(path))}
        if not self.is_free(path) and os.path.isdir(self.root + path):
            found = {entry.name: entry for entry in os.scandir(self.root + path)} | found
        return [
            entry
            for name, entry in found.items()
            if not self._is_noted(name) or os.path.lexists(self.shown(f"{path}/{name}"))
        ]

    def remove(self, path: str) -> None:
        """With all that is in it."""
        shown = self.shown(path)
        os.lstat(shown)
        ours = path if self.is_free(path) else self.root + path
        if os.path.isdir(ours) and not os.path.islink(ours):
            shutil.rmtree(ours)
        elif os.path.lexists(ours):
            os.remove(ours)
        self._mark_of(path).touch()
        self._note(path)

    def move(self, source: str, target: str) -> None:
        """What exists for real is copied, so that the script finds it under its new name."""
        if source == target:
            return
        shown = self.shown(source)
        os.lstat(shown)
        if os.path.lexists(self.shown(target)):
            if stat.S_ISDIR(os.lstat(self.shown(target)).st_mode) and self.entries(target):
                raise _error(errno.ENOTEMPTY, target)
            self.remove(target)
        if os.path.islink(shown):
            os.symlink(os.readlink(shown), self.new(target))
        elif os.path.isdir(shown):
            os.mkdir(self.new(target))
            for entry in self.entries(source):
                self.move(f"{source}/{entry.name}", f"{target}/{entry.name}")
        elif shown == source and not self.is_free(source):
            shutil.copy2(source, self.new(target))
        else:
            shutil.move(shown, self.new(target))
        if os.path.lexists(self.shown(source)):
            self.remove(source)
