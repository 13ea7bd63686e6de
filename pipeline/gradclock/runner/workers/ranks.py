"""The coordinator's lines to the ranks of one worker, and what is said of one that is lost."""

import os
import re
import signal
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from gradclock.errors import YOUR_FRAMES

SHOW_STACK = signal.SIGUSR2
_PACKAGE = re.escape(str(Path(__file__).parents[2]))
_FRAME = re.compile(r'File "(.+)", line (\d+) in')
_NOT_THEIRS = re.compile(rf"^<|/lib/python|^{_PACKAGE}/(?!sweeps/models/)")
_WAITING = re.compile(rf"/torch/(distributed|nn/parallel|autograd)/|^{_PACKAGE}|/multiprocessing/")
_MOST_NAMED = 4  # ranks
_FOR_A_STACK_S = 0.2


class Rank(NamedTuple):
    number: int
    pid: int
    connection: Connection

    @property
    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False


def admit(door: socket.socket) -> Rank:
    message, [descriptor], _, _ = socket.recv_fds(door, 64, 1)
    number, pid = map(int, message.split())
    return Rank(number, pid, Connection(descriptor))


def users_stack(dump: str) -> tuple[str, str]:
    """From faulthandler's output: the user's innermost line, after "at", and all their frames."""
    frames = _FRAME.findall(dump)
    theirs = [f"{file}:{line}" for file, line in frames if not _NOT_THEIRS.search(file)]
    stack = [f"  {place}" for place in dict.fromkeys(reversed(theirs))]
    details = "\n".join([YOUR_FRAMES, *stack]) if len(stack) > 1 else ""
    return f" at {theirs[0]}" if theirs else "", details


def _main_thread(pid: int, log: int) -> str:
    """Its stack, which it writes to the log. That is then as it was."""
    size = os.fstat(log).st_size
    with suppress(ProcessLookupError):
        os.kill(pid, SHOW_STACK)
    time.sleep(_FOR_A_STACK_S)
    dump = os.pread(log, os.fstat(log).st_size - size, size).decode(errors="replace")
    os.ftruncate(log, size)
    return dump.rpartition("most recent call first")[2]


def describe_hang(ranks: list[Rank], log: int) -> tuple[str, str]:
    """Where the ranks are, those that hold the others up first, and the frames of the first."""
    found = []
    for number, pid, _ in ranks:
        main_thread = _main_thread(pid, log)
        innermost = _FRAME.search(main_thread)
        waits = bool(innermost and _WAITING.search(innermost[1]))
        found.append((waits, number, *users_stack(main_thread)))
    found.sort()
    said = (
        f"Rank {number} {'waits' if waits else 'hangs'}{where}."
        for waits, number, where, _ in found[:_MOST_NAMED]
    )
    return " ".join(said), found[0][3]
