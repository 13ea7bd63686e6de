"""A worker process: it answers one request at a time, until the coordinator hangs up."""

import os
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
from gradclock.runner.workers import heap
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


def serve(connection: Connection, answer: Answerer) -> bool:
    """Returns true if this process is now to start workers of its own."""
    with suppress(OSError):  # when memory runs out, the kernel should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    log, given = recv_handle(connection), connection.recv()
    if given:  # otherwise they are its parent's, as the user's code left them
        os.chdir(given.cwd)
        os.environ.update(given.environment)
        sys.path[:], sys.argv[1:], sys.dont_write_bytecode = given.path, [], True
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    cast(TextIOWrapper, sys.__stdout__).reconfigure(line_buffering=True)  # a crash would lose it
    warnings.simplefilter("ignore")
    heartbeat.listeners[:] = [lambda compiling: connection.send(Beat(compiling))]
    with suppress(EOFError):
        request = connection.recv()
        if _runs_a_script(request):
            heap.shuffle()
        else:
            heap.fix_thresholds()
        while True:
            connection.send(reply := answer(request))
            if isinstance(request, Preload) and isinstance(reply, int):
                return True
            request = connection.recv()
    return False
