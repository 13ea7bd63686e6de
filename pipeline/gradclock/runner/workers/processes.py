"""The coordinator's handles on the zygote and its workers."""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

from gradclock import host
from gradclock.errors import BadInput, unknown, without_controls
from gradclock.results.outcomes import Status
from gradclock.runner.cases import Sampling
from gradclock.runner.workers import ranks
from gradclock.runner.workers.requests import Beat, Failure, Preload, Reply, Request
from gradclock.runner.workers.serving import Surroundings

_MOST_LINES, _MOST_BYTES = 40, 20_000  # of a worker's output
_PROGRAM = "gradclock.commands.worker"  # the main module of the zygote's process
_SPARE_BYTES = 200 << 20
_DYING_S = 0.05  # from the closing of a process's connections to its end


def worker_environment() -> dict[str, str]:
    # Kineto logs every start and stop of the profiler unless told not to.
    return {"KINETO_LOG_LEVEL": "5", **os.environ}


def _start_method() -> str:
    """A fork is quick, but safe only on Linux."""
    chosen = os.environ.get("GRADCLOCK_START") or ("fork" if sys.platform == "linux" else "spawn")
    if chosen not in ("fork", "spawn"):
        raise unknown("GRADCLOCK_START", chosen, ("fork", "spawn"))
    return chosen


class Parent:
    """A process that starts and ends workers."""

    printed = ""  # by the user's code, where its workers come with that loaded

    def __init__(self, control: socket.socket, is_loaded: bool) -> None:
        self.control, self.is_loaded = control, is_loaded
        self.used, self.lock = False, threading.Lock()

    def request(self, message: bytes, descriptors: list[int]) -> int:
        try:
            with self.lock:
                socket.send_fds(self.control, [message], descriptors)
                answer = int(self.control.recv(64))
        except (OSError, ValueError):
            raise BadInput("Workers cannot start. Check that `import torch` works here.") from None
        except KeyboardInterrupt:
            self.close()  # its answer would be taken for the next request's
            raise
        self.used = True
        return answer

    def close(self) -> None:
        self.control.close()


class _Preloaded(Parent):
    """A worker that has called a factory, and now starts workers of its own."""

    def __init__(self, worker: "Worker", serves: set[object]) -> None:
        super().__init__(socket.socket(fileno=os.dup(worker.connection.fileno())), is_loaded=True)
        self.worker, self.serves, self.printed = worker, serves, worker.printed()

    def close(self) -> None:
        super().close()
        self.worker.__exit__()


class Zygote(Parent):
    """It has imported torch. Below it, a parent for each factory has imported what that needs."""

    def __init__(self) -> None:
        control, theirs = socket.socketpair()
        super().__init__(control, is_loaded=False)
        self.forks = _start_method() == "fork"
        self.loaded: list[_Preloaded] = []  # the latest to be used comes last
        self.unsafe = set[object]()
        home = str(Path(__file__).parents[3])
        code = f"import sys; sys.path.append({home!r}); import {_PROGRAM} as w; w.main()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, _start_method(), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=worker_environment(),
                process_group=0,  # Ctrl-C is for the coordinator alone
            )

    def for_factory(self, request: Preload, sampling: Sampling) -> Parent:
        """Raises `Failure` if the factory does."""
        target = request.target
        if target.is_ours or target.is_script or not self.forks:
            return self
        factory = target.location, target.attribute, target.pickled, target.tree, request.args
        if factory in self.unsafe:
            return self
        wanted = factory, request.batch_size
        if parent := next((parent for parent in self.loaded if wanted in parent.serves), None):
            self.loaded.remove(parent)
        else:
            self.unload(keep=1)  # each holds its libraries, and a comparison has two sides
            with ExitStack() as ending:
                worker = ending.enter_context(Worker(self, sampling))
                if (size := worker.ask(request)) is None:
                    self.unsafe.add(factory)
                    return self
                ending.pop_all()
            parent = _Preloaded(worker, {wanted, (factory, size)})
        self.loaded.append(parent)
        return parent

    def unload(self, keep: int = 0) -> None:
        """The user's files may change before the next job."""
        while len(self.loaded) > keep:
            self.loaded.pop(0).close()
        if not keep:
            self.unsafe.clear()

    def close(self) -> None:
        with suppress(OSError):  # a fork of this process, such as a loader's, holds the socket too
            self.control.shutdown(socket.SHUT_RDWR)
        super().close()
        if not self.used:
            self.process.kill()
        self.process.wait()


_running: list[Zygote] = []


@contextmanager
def zygote() -> Iterator[Zygote]:
    """Start importing torch now, in the background. Nested uses share the outer one's process."""
    if _running and _running[-1].process.poll() is None:
        running, is_new = _running[-1], False
    else:
        _running.append(running := Zygote())
        is_new = True
    try:
        yield running
    finally:
        running.unload()
        if is_new:
            _running.pop().close()


class Worker:
    """Once it has started ranks, they get the requests, and their replies are merged."""

    def __init__(self, parent: Parent, sampling: Sampling) -> None:
        self.parent, self.sampling = parent, sampling
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid = parent.request(b"start", [theirs.fileno()])
        self.connection = Connection(ours.detach())
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.oom_kills = host.oom_kills()
        self.exit_code: int | None = None
        self.deadline = math.inf  # of the whole job
        path = [folder or os.getcwd() for folder in sys.path] + [os.getcwd()]
        given = None if parent.is_loaded else Surroundings(os.getcwd(), path, worker_environment())
        send_handle(self.connection, self.log.fileno(), self.pid)
        self.ranks: list[ranks.Rank] = []
        self.door, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs:
            send_handle(self.connection, theirs.fileno(), self.pid)
        self.connection.send(given)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        self.log.close()

    def end(self) -> None:
        if self.exit_code is None:
            self.exit_code = 0
            with suppress(psutil.Error):  # a child may have left the worker's process group
                for child in psutil.Process(self.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            with suppress(BadInput):
                self.exit_code = self.parent.request(str(self.pid).encode(), [])
            self.door.close()
            for connection in {self.connection, *self._answering}:
                connection.close()

    def pause(self, paused: bool) -> None:
        """An idle worker's spinning threads would slow down another's turn."""
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def printed(self) -> str:
        start = max(0, os.fstat(self.log.fileno()).st_size - _MOST_BYTES)
        return os.pread(self.log.fileno(), _MOST_BYTES, start).decode(errors="replace")

    def _last_output(self) -> str:
        own = self.printed().partition("Fatal Python error")[0]  # `_death` has read the rest
        lines = without_controls((self.parent.printed + own).replace("\r", "\n")).splitlines()
        output = [f"  {line[:300]}" for line in lines if line.strip()][-_MOST_LINES:]
        return "\n".join(["Its last output:", *output]) if output else ""

    def ask(self, request: Request[Reply], extra_s: float = 0) -> Reply:
        """Raises `Failure`."""
        try:
            return self._ask(request, extra_s)
        except Failure as failure:
            failure.details = f"{failure.details}\n\n{self._last_output()}".strip()
            raise

    @property
    def _answering(self) -> list[Connection]:
        return [rank.connection for rank in self.ranks] or [self.connection]

    def _ask(self, request: Request[Reply], extra_s: float) -> Reply:
        replies, compiling = dict[Connection, Reply](), dict[Connection, bool]()
        try:
            for connection in self._answering:
                connection.send(request)
            while not replies.keys() >= set(self._answering):
                connection = self._await(any(compiling.values()), extra_s)
                match reply := connection.recv():
                    case Failure():
                        raise self._cause() or reply
                    case Beat():
                        compiling[connection] = reply.compiling
                    case _:
                        replies[connection] = reply
        except (EOFError, ConnectionError):
            raise self._cause() or self._death() from None
        first, *others = (replies[connection] for connection in self._answering)
        return request.merged([first, *others]) if others else first

    def _await(self, is_compiling: bool, extra_s: float) -> Connection:
        """One that has a message."""
        setting = "compile_timeout" if is_compiling else "timeout"
        limit = getattr(self.sampling, setting)
        deadline = time.monotonic() + limit + extra_s
        while True:
            ready: list[Any] = wait([self.door, *{self.connection, *self._answering}], 0.25)
            if self.door in ready:
                self.ranks = sorted([*self.ranks, ranks.admit(self.door)])
            elif ready:
                return ready[0]
            elif failure := self._lost_rank():
                raise failure
            elif host.free_memory() < _SPARE_BYTES:
                self.end()
                raise Failure(
                    Status.OUT_OF_MEMORY, "It took all the memory. Lower batch_size.", True
                )
            elif time.monotonic() > self.deadline:
                self.end()
                raise Failure(Status.TIMEOUT, "The budget ran out. Raise budget=.", True)
            elif time.monotonic() > deadline:
                raise self._hang(f"A call took over {limit:g} s.", setting)

    def _hang(self, reason: str, setting: str) -> Failure:
        details = ""
        if self.ranks:
            where, details = ranks.describe_hang(self.ranks, self.log.fileno())
            reason = f"{reason} {where}"
        self.end()
        return Failure(
            Status.TIMEOUT, f"{reason} Raise {setting}=, or look for a hang.", True, details
        )

    def _cause(self) -> Failure | None:
        """The other ranks fail when one dies, and that is only its effect."""
        time.sleep(_DYING_S * bool(self.ranks))
        return self._lost_rank()

    def _lost_rank(self) -> Failure | None:
        dead = next((rank for rank in self.ranks if not rank.is_alive), None)
        return self._death(f"Rank {dead.number} died") if dead else None

    def _death(self, what: str = "") -> Failure:
        self.end()
        code = self.exit_code or 0
        is_killed = what or code == -signal.SIGKILL
        if is_killed and host.oom_kills() != self.oom_kills:
            return Failure(
                Status.OUT_OF_MEMORY, "The kernel killed it for memory. Lower batch_size.", True
            )
        name = {known.value: known.name for known in signal.Signals}.get(-code, f"signal {-code}")
        how = f"was killed by {name}" if code < 0 else f"exited with {code}"
        where, details = ranks.users_stack(self.printed())
        reason = f"{what or f'The worker {how}'}{where}. Run that code alone to debug it."
        return Failure(Status.CRASHED, reason, True, details)


class OutOfMemory(BadInput):
    pass


def ask_once(
    zygote: Zygote,
    sampling: Sampling,
    about: str,
    request: Request[Reply],
    load: Preload | None = None,
    deadline: float = math.inf,
) -> Reply:
    """One request to a fresh worker, before any timing: a failure here is bad input."""
    try:
        with Worker(zygote.for_factory(load, sampling) if load else zygote, sampling) as worker:
            worker.deadline = deadline
            return worker.ask(request)
    except Failure as failure:
        unplaced = failure.fatal or failure.status != Status.CRASHED
        unplaced |= bool(load and load.target.tree)  # the lines are that revision's
        kind = OutOfMemory if failure.status == Status.OUT_OF_MEMORY else BadInput
        raise kind(f"{about}: {failure.in_full()}" if unplaced else failure.in_full()) from None
