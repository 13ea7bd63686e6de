"""A worker process: it answers one request at a time, until the coordinator hangs up."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from gradclock import heartbeat
from gradclock.workers.requests import Beat, Request


class Surroundings(NamedTuple):
    cwd: str
    path: list[str]
    environment: dict[str, str]
    log: str


def serve(connection: Connection, answer: Callable[[Request[Any]], object]) -> None:
    with suppress(OSError):  # when memory runs out, the kernel should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    given: Surroundings = connection.recv()
    os.chdir(given.cwd)
    os.environ.update(given.environment)
    sys.path[:], sys.argv[1:], sys.dont_write_bytecode = given.path, [], True
    with open(given.log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    warnings.simplefilter("ignore")
    heartbeat.listeners.append(lambda compiling: connection.send(Beat(compiling)))
    with suppress(EOFError):
        while True:
            connection.send(answer(connection.recv()))
