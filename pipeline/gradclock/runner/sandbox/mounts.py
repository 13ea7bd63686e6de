"""A mount namespace in which the kernel sends every change to a scratch folder.

The process gets a new root that mirrors the real one. Each real folder appears in it as the lower
layer of an overlayfs, or else read-only, so nothing that exists is writable.
"""

import os
import re
import shutil
import stat
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gradclock.runner.sandbox import linux

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_CAPABILITIES_VERSION = 0x20080522
_MOST_ENTRIES = 2000  # of a folder that is mirrored entry by entry
_MOST_COPIED_BYTES = 1 << 20  # of a file in such a folder
_SHARED_MEMORY = Path("/dev/shm")


def _mount(source: object, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    places = os.fsencode(str(source)), os.fsencode(target)
    linux.call("mount", *places, kind.encode(), flags, options.encode())


def _bind_read_only(real: Path, shown: Path) -> None:
    _mount(real, shown, _BIND | _RECURSIVE)
    change = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
    linux.call("syscall", _MOUNT_SETATTR, _AT_CWD, bytes(shown), _AT_RECURSIVE, change, len(change))


def _mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split()[4] for line in lines)
    names = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), e) for e in escaped)
    return {Path(os.fsdecode(name)) for name in names}


def _sockets() -> set[Path]:
    """The files of the sockets that local services listen on."""
    lines = Path("/proc/net/unix").read_bytes().splitlines()
    return {
        Path(os.fsdecode(line[line.index(b"/") :])).resolve() for line in lines if b" /" in line
    }


class _Mirror:
    """Builds the new root in `folder`. `places` are folders that the script is likely to write."""

    def __init__(self, folder: Path, places: Sequence[Path]) -> None:
        self.folder, self.root, self.places = folder, folder / "root", places
        self.above_mounts = {parent for point in _mount_points() for parent in point.parents}
        self.layers = 0

    def shown(self, real: Path) -> Path:
        return self.root / real.relative_to("/")

    def _overlay(self, real: Path, home: Path) -> None:
        self.layers += 1
        upper, work = home / f"upper{self.layers}", home / f"work{self.layers}"
        work.mkdir()
        upper.mkdir()
        # In a user namespace the kernel cannot copy a folder that is somebody else's.
        for place in (place for place in self.places if place.is_relative_to(real)):
            (upper / place.relative_to(real)).mkdir(parents=True, exist_ok=True)
        # By descriptor, as a comma or a colon in a path would be read as a separator.
        lower, top, spare = layers = [os.open(path, os.O_PATH) for path in (real, upper, work)]
        by = "/proc/self/fd/"
        try:
            options = f"lowerdir={by}{lower},upperdir={by}{top},workdir={by}{spare},userxattr"
            _mount("overlay", self.shown(real), 0, "overlay", options)
        finally:
            for layer in layers:
                os.close(layer)

    def _entry(self, real: Path) -> None:
        shown, status = self.shown(real), real.lstat()
        if stat.S_ISLNK(status.st_mode):
            shown.symlink_to(real.readlink())
        elif stat.S_ISDIR(status.st_mode):
            shown.mkdir()
            self._folder(real)
        elif real.is_file() and status.st_size <= _MOST_COPIED_BYTES and os.access(real, os.W_OK):
            shutil.copy2(real, shown)
        else:
            shown.touch()
            _bind_read_only(real, shown)

    def _folder(self, real: Path) -> None:
        """A user namespace allows no overlay over a folder that has a mount below it."""
        is_system = real in (Path("/proc"), Path("/sys"), Path("/dev"))
        if is_system or (real in self.above_mounts and not os.access(real, os.R_OK)):
            _bind_read_only(real, self.shown(real))
        elif real not in self.above_mounts:
            try:
                self._overlay(real, self.folder)
            except OSError:
                _bind_read_only(real, self.shown(real))
        elif len(entries := list(real.iterdir())) <= _MOST_ENTRIES:
            for entry in filter(os.path.lexists, entries):
                self._entry(entry)
        else:
            _bind_read_only(real, self.shown(real))

    def build(self, scratch: Path) -> None:
        self.root.mkdir()
        _mount(self.root, self.root, _BIND)
        self._folder(Path("/"))
        _mount("/proc", self.shown(Path("/proc")), _BIND | _RECURSIVE)
        (memory := self.folder / "memory").mkdir()
        _mount("tmpfs", memory, 0, "tmpfs")  # loaders pass their batches through it
        self._overlay(_SHARED_MEMORY.resolve(), memory)
        for socket in _sockets():  # one that is seen through an overlay takes no connection
            with suppress(OSError):
                if socket.is_socket():
                    _mount(socket, self.shown(socket), _BIND)
        _mount(scratch, self.shown(scratch), _BIND)


def _unshare() -> bool:
    """Returns whether that took a user namespace, in which only our own user and group exist."""
    with suppress(PermissionError):
        linux.call("unshare", _NEW_MOUNTS)
        return False
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", _NEW_USERS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


def _enter(folder: Path, scratch: Path, places: Sequence[Path]) -> None:
    here = Path.cwd()
    is_writable, is_ours = os.access(here, os.W_OK), here.stat().st_gid == os.getegid()
    has_own_users = _unshare()
    _mount("none", Path("/"), _RECURSIVE | _PRIVATE)
    folder.mkdir()
    mirror = _Mirror(folder, places if has_own_users else ())
    mirror.build(scratch)
    if is_writable and not os.access(mirror.shown(here), os.W_OK):
        raise OSError(f"{here} takes no overlay")
    if is_writable and has_own_users and not is_ours:
        raise OSError(f"the files in {here} belong to a group that the namespace lacks")
    os.chroot(mirror.root)
    os.chdir(here)
    if has_own_users:  # it came with rights that the script does not otherwise have
        linux.call("capset", struct.pack("=Ii", _CAPABILITIES_VERSION, 0), bytes(24))


def enter(folder: Path, scratch: Path, places: Sequence[Path]) -> bool:
    """Send this process's changes to `folder`, for good. Returns whether the system allows it.

    Only `scratch` stays really writable. A child tries first, since a failure halfway would leave
    this process in a namespace of no use.
    """
    if not (child := os.fork()):
        try:
            _enter(folder / "trial", scratch, places)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        return False
    _enter(folder / "mounts", scratch, places)
    return True
