"""A worker process: it answers one request at a time, until the coordinator hangs up."""

import faulthandler
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from io import TextIOWrapper
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NamedTuple, cast

from gradclock.runner.cases import PlannedCase
from gradclock.runner.workers import heap, ranks
from gradclock.runner.workers.requests import Beat, Preload, Request
from gradclock.torch_ext import heartbeat

Answerer = Callable[[Request[Any]], object]


class Surroundings(NamedTuple):
    cwd: str
    path: list[str]
    environment: dict[str, str]


def _runs_a_script(request: Request[Any]) -> bool:
    """A script has its worker to itself, and pays the page faults that it would pay alone."""
    planned: PlannedCase | None = getattr(request, "planned", None)
    return bool(planned and planned.target.is_script)


class Line:
    """This process's line to the coordinator."""

    connection: Connection
    door: socket.socket  # through which each rank gives the coordinator a line of its own
    answer: Answerer
    request: Request[Any]  # that is being answered

    def __init__(self) -> None:
        self.pid, self.is_rank, self.number = os.getpid(), False, 0
        self.after_fork: list[Callable[[], None]] = []  # for a rank, as no thread survives one

    @property
    def is_ours(self) -> bool:
        """False in any other fork, such as a loader's worker."""
        return self.pid == os.getpid()

    def become_rank(self, number: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.door, [f"{number} {os.getpid()}".encode()], [theirs.fileno()])
        self.earlier = getattr(self, "connection", None)  # closing it would look like a death
        self.connection = Connection(ours.detach())
        for restart in () if self.is_ours else self.after_fork:
            restart()
        self.pid, self.is_rank, self.number = os.getpid(), True, number
        faulthandler.enable()
        faulthandler.register(ranks.SHOW_STACK)
        signal.signal(signal.SIGTERM, lambda *_: None)  # or a launcher would hide which one died


line = Line()


def _answer_all(answer: Answerer, request: Request[Any]) -> bool:
    cast(TextIOWrapper, sys.__stdout__).reconfigure(line_buffering=True)  # a crash would lose it
    warnings.simplefilter("ignore")
    heartbeat.listeners[:] = [lambda compiling: line.connection.send(Beat(compiling))]
    line.answer = answer
    while True:
        line.request = request
        reply = answer(request)  # which may give this process another connection
        line.connection.send(reply)
        if isinstance(request, Preload) and isinstance(reply, int):
            return True
        request = line.connection.recv()


def serve(connection: Connection, answer: Answerer) -> bool:
    """Returns true if this process is now to start workers of its own."""
    with suppress(OSError):  # when memory runs out, the kernel should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    log, door, given = recv_handle(connection), recv_handle(connection), connection.recv()
    line.connection, line.door, line.pid = connection, socket.socket(fileno=door), os.getpid()
    if given:  # otherwise they are its parent's, as the user's code left them
        os.chdir(given.cwd)
        os.environ.update(given.environment)
        sys.path[:], sys.argv[1:], sys.dont_write_bytecode = given.path, [], True
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    with suppress(EOFError):
        request = connection.recv()
        if _runs_a_script(request):
            heap.shuffle()
        else:
            heap.fix_thresholds()
        return _answer_all(answer, request)
    return False


def serve_as_rank(
    answer: Answerer, request: Request[Any], door: socket.socket, number: int
) -> None:
    """In a fresh process, from the request that the process which started it was answering."""
    line.door, sys.dont_write_bytecode = door, True
    line.become_rank(number)
    with suppress(EOFError):
        _answer_all(answer, request)
