"""A process that the kernel asks before each system call that opens or changes a file.

It uses seccomp's notifications, which containers allow where they forbid namespaces. It refuses
what goes round the redirection: a change to a real file, or a read of one that the script has
replaced.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from gradclock.runner.sandbox import linux
from gradclock.runner.sandbox.overlay import KNOWINGLY, WRITES, Overlay
from gradclock.runner.scratch import SHARED_MEMORY_NOTE


class _Call(NamedTuple):
    """A system call, with the positions of its arguments."""

    numbers: tuple[int | None, int | None]  # on x86-64 and on Arm
    paths: tuple[tuple[int | None, int | None], ...]  # each a folder's descriptor and a name
    follows_links: bool = True
    flags: int | None = None  # for one that opens, and so may only read
    creates: bool = False  # for one that does nothing if its path exists
    looks: bool = False  # for one that only asks about its path


_NAME, _AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
_CALLS = {
    "open": _Call((2, None), _NAME, flags=1),
    "openat": _Call((257, 56), _AT, flags=2),
    "stat": _Call((4, None), _NAME, looks=True),
    "lstat": _Call((6, None), _NAME, False, looks=True),
    "newfstatat": _Call((262, 79), _AT, False, looks=True),
    "statx": _Call((332, 291), _AT, False, looks=True),
    "access": _Call((21, None), _NAME, looks=True),
    "faccessat": _Call((269, 48), _AT, looks=True),
    "faccessat2": _Call((439, 439), _AT, looks=True),
    "readlink": _Call((89, None), _NAME, False, looks=True),
    "readlinkat": _Call((267, 78), _AT, False, looks=True),
    "creat": _Call((85, None), _NAME),
    "truncate": _Call((76, 45), _NAME),
    "rename": _Call((82, None), ((None, 0), (None, 1)), False),
    "renameat": _Call((264, 38), ((0, 1), (2, 3)), False),
    "renameat2": _Call((316, 276), ((0, 1), (2, 3)), False),
    "link": _Call((86, None), ((None, 0), (None, 1)), False),
    "linkat": _Call((265, 37), ((0, 1), (2, 3))),
    "mkdir": _Call((83, None), _NAME, False, creates=True),
    "mkdirat": _Call((258, 34), _AT, False, creates=True),
    "mknod": _Call((133, None), _NAME, False, creates=True),
    "mknodat": _Call((259, 33), _AT, False, creates=True),
    "symlink": _Call((88, None), ((None, 1),), False, creates=True),
    "symlinkat": _Call((266, 36), ((1, 2),), False, creates=True),
    "rmdir": _Call((84, None), _NAME, False),
    "unlink": _Call((87, None), _NAME, False),
    "unlinkat": _Call((263, 35), _AT, False),
    "chmod": _Call((90, None), _NAME),
    "fchmod": _Call((91, 52), _DESCRIPTOR),
    "fchmodat": _Call((268, 53), _AT),
    "fchmodat2": _Call((452, 452), _AT),
    "chown": _Call((92, None), _NAME),
    "fchown": _Call((93, 55), _DESCRIPTOR),
    "lchown": _Call((94, None), _NAME, False),
    "fchownat": _Call((260, 54), _AT),
    "utime": _Call((132, None), _NAME),
    "utimes": _Call((235, None), _NAME),
    "futimesat": _Call((261, None), _AT),
    "utimensat": _Call((280, 88), _AT),
    "setxattr": _Call((188, 5), _NAME),
    "lsetxattr": _Call((189, 6), _NAME, False),
    "fsetxattr": _Call((190, 7), _DESCRIPTOR),
    "removexattr": _Call((197, 14), _NAME),
    "lremovexattr": _Call((198, 15), _NAME, False),
    "fremovexattr": _Call((199, 16), _DESCRIPTOR),
}
_TRACKED = "sem.mp-", "sem.loky-", "psm_"  # random names, which a process that we kill would remove
_WITHHELD = 425, 437, 463, 466  # io_uring, openat2 and *xattrat: callers then use the calls above
_MACHINES = {"x86_64": (0, 317), "aarch64": (1, 277)}  # the column of `numbers`, and seccomp's own
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _RECEIVE, _SEND, _CONTINUE = 1, 8, 0xC0502100, 0xC0182101, 1
_NOTICE = struct.Struct("=QIIiIQ6Q")
_AT_CWD, _ON_PARENTS_DEATH, _LONGEST_PATH = -100, 1, 4096


def _install_filter(numbers: list[int], seccomp: int) -> int:
    """Returns the descriptor on which these calls are announced."""
    program = [(_LOAD, 0, 0, 0)]
    for some, action in ((numbers, _NOTIFY), (_WITHHELD, _FAIL | errno.ENOSYS)):
        for number in some:
            program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, action)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *line) for line in program))
    linux.forgo_privileges()
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return linux.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER, header)


def _text_at(thread: int, address: int) -> str:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, address).partition(b"\0")[0])


class _Judge:
    def __init__(self, overlay: Overlay, imported_from: list[str]) -> None:
        self.overlay, self.imported_from = overlay, imported_from
        self.python = os.readlink("/proc/self/exe")
        self.shared_memory = set(os.listdir("/dev/shm"))  # what is made later may be changed

    def _may_change(self, path: str) -> bool:
        name = path.removeprefix("/dev/shm/").partition("/")[0]
        is_new_memory = path.startswith("/dev/shm/") and name not in self.shared_memory
        if is_new_memory and name.startswith(_TRACKED):
            (Path(self.overlay.root).parent / f"{SHARED_MEMORY_NOTE}{name}").touch()
        return is_new_memory or self.overlay.is_free(path)

    def _objection(self, call: _Call, flags: int, folder: str, name: str) -> str:
        only_reads = call.looks or (call.flags is not None and not flags & WRITES)
        given = os.path.join(folder, name)
        may_be_stale = flags & os.O_DIRECTORY or self.overlay.may_differ(given)
        if only_reads and (name.startswith(KNOWINGLY) or not may_be_stale):
            return ""
        if given.startswith(("/proc/", "/dev/fd/", "/dev/std")) or not given.startswith("/"):
            return ""  # a stream of that process's own
        parent, last = os.path.split(given.rstrip("/"))
        path = os.path.join(os.path.realpath(parent), last)
        path = os.path.realpath(path) if call.follows_links else path
        if call.looks and self.overlay.shown(path) == path:
            return ""
        if only_reads:
            is_stale = path not in self.imported_from and self.overlay.is_changed(path)
            return f"read {path}, which the script had changed" if is_stale else ""
        if call.creates and os.path.lexists(path) and not self.overlay.is_changed(path):
            return ""
        return "" if self._may_change(path) else f"write {path}"

    def objection(self, call: _Call, thread: int, arguments: list[int]) -> str:
        """What the call would do that cannot be allowed, or nothing."""
        if call.looks and os.readlink(f"/proc/{thread}/exe") == self.python:
            return ""  # the redirection itself must look at the real files
        flags = 0 if call.flags is None else arguments[call.flags]
        for at, position in call.paths:
            address = 0 if position is None else arguments[position]
            name = _text_at(thread, address) if address else ""
            descriptor = _AT_CWD if at is None else ctypes.c_int(arguments[at]).value
            start = "cwd" if descriptor == _AT_CWD else f"fd/{descriptor}"
            folder = "/" if name.startswith("/") else os.readlink(f"/proc/{thread}/{start}")
            if objection := self._objection(call, flags, folder, name):
                return objection
        return ""


def _answer(
    listener: int, calls: dict[int, _Call], judge: _Judge, refuse: Callable[[str], None]
) -> None:
    fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
    key, thread, _, number, _, _, *arguments = _NOTICE.unpack(notice)
    try:
        error = 0
        if objection := judge.objection(calls[number], thread, arguments):
            with open(f"/proc/{thread}/comm", errors="replace") as name:
                refuse(f"{name.read().strip()} tried to {objection}")
            error = errno.EACCES
    except OSError:  # a bad address or descriptor, or a thread that has ended
        error = errno.EBADF
    fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", key, 0, -error, 0 if error else _CONTINUE))


def _watch(child: int, listeners: list[int], answer: Callable[[int], None]) -> NoReturn:
    """Answer until the child ends, and then end as it did."""
    ended = os.pidfd_open(child)
    while ended not in select.select([ended, *listeners], [], [])[0]:
        with suppress(OSError):  # the caller was interrupted, and will ask again
            answer(listeners[0])
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def start(overlay: Overlay, imported_from: list[str], refuse: Callable[[str], None]) -> None:
    """Return in a child that is watched. Raises OSError if the system cannot.

    The watcher is the parent, since only an ancestor may read the paths in another's memory.
    `refuse` is told of each refusal. Python may list the folders that it has `imported_from`.
    """
    if platform.machine() not in _MACHINES:
        raise OSError(f"gradclock has no table of the system calls of {platform.machine()}")
    column, seccomp = _MACHINES[platform.machine()]
    calls = {n: call for call in _CALLS.values() if (n := call.numbers[column]) is not None}
    judge, (ours, theirs) = _Judge(overlay, imported_from), socket.socketpair()
    os.close(os.pidfd_open(os.getpid()))  # an older kernel fails here, while that is still harmless
    if child := os.fork():
        try:
            theirs.close()
            listeners = socket.recv_fds(ours, 1, 1)[1]
            _watch(child, listeners, lambda listener: _answer(listener, calls, judge, refuse))
        finally:
            os._exit(1)
    linux.call("prctl", _ON_PARENTS_DEATH, int(signal.SIGKILL))
    with ours, theirs:
        listener = _install_filter(list(calls), seccomp)
        socket.send_fds(theirs, [b"."], [listener])
        os.close(listener)
