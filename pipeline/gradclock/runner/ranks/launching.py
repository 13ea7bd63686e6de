"""Making each process that a script, a library or torch's launcher starts for a rank our worker.

A fork goes on with the request that its parent was answering. A fresh process is handed that
request, and answers it from the start.
"""

import inspect
import itertools
import multiprocessing.spawn
import operator
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from socket import socket
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from gradclock.errors import BadInput
from gradclock.runner.sandbox.redirect import replace_everywhere
from gradclock.runner.workers import serving
from gradclock.runner.workers.serving import line
from gradclock.torch_ext.frames import PACKAGE, USER, rank
from gradclock.torch_ext.patching import around

Program = Callable[[], object]
_JOINING = {"init_process_group", "init_device_mesh"}
_MAIN = "init_main_from_path", "init_main_from_name"  # in what a spawned process is sent first


class Assignment(NamedTuple):
    """What a fresh process runs as its loop: a function, or else the words after `python`."""

    number: int  # among the processes that were started for ranks
    program: Program | None = None
    words: tuple[str, ...] = ()


assigned: Assignment | None = None  # in such a process


class Launches:
    """`run` makes this process the rank of that index, runs a program in it, and never returns."""

    def __init__(self, folder: Path, run: Callable[[int, Program], object]) -> None:
        self.folder, self.run = folder, run
        self.started = 0  # processes
        self.main: dict[str, str] = {}  # how the latest one would have imported the script

    def watch(self) -> None:
        """For the rest of this process."""
        plain = torch.multiprocessing.start_processes
        replace_everywhere({plain: partial(self._start_processes, plain)})
        start, popen = BaseProcess.start, subprocess.Popen.__init__
        BaseProcess.start = lambda process: self._start(start, process)  # type: ignore[method-assign,assignment]
        subprocess.Popen.__init__ = lambda *given, **named: self._popen(popen, *given, **named)  # type: ignore[method-assign]

    @property
    def _is_launcher(self) -> bool:
        return line.is_ours and not line.is_rank

    @contextmanager
    def _without_main(self) -> Iterator[None]:
        """A spawned process must import the script only once our hooks are in place."""

        def prepared(plain: Any, name: str) -> dict[str, Any]:
            given = plain(name)
            self.main = {key: given.pop(key) for key in _MAIN if key in given}
            return given

        with around(multiprocessing.spawn, "get_preparation_data", prepared):
            yield

    def _start_processes(
        self, plain: Any, fn: Any, args: tuple = (), nprocs: int = 1, *more: Any, **named: Any
    ) -> Any:
        if line.is_ours and line.is_rank and not assigned:
            raise BadInput("It starts its own ranks. Give it neither ranks= nor a launcher.")
        if not self._is_launcher:
            return plain(fn, args, nprocs, *more, **named)
        self.started += nprocs
        with self._without_main():
            return plain(_Rank(self, partial(_with_index, fn, args)), (), nprocs, *more, **named)

    def _start(self, plain: Any, process: BaseProcess) -> None:
        own = vars(process)
        may_be_a_rank = self._is_launcher and not process.daemon  # as a loader's worker is
        if not (may_be_a_rank and _joins_a_group(own["_target"], *own["_args"])):
            return plain(process)
        call = partial(_without_index, partial(own["_target"], *own["_args"], **own["_kwargs"]))
        own.update(_target=_Rank(self, call), _args=(self.started,), _kwargs={})
        self.started += 1
        with self._without_main():
            return plain(process)

    def _popen(self, plain: Any, process: Any, args: Any, *more: Any, **named: Any) -> None:
        """Lightning starts the script again for each further rank."""
        index = (named.get("env") or {}).get("LOCAL_RANK")
        if index and self._is_launcher and isinstance(args, list | tuple):
            python, *words = map(str, args)
            if python == sys.executable:
                words = list(itertools.dropwhile("-u".__eq__, words))
                args = [python, "-P", "-c", self._handing_over(int(index), words)]
                named |= {"pass_fds": [line.door.fileno()], "start_new_session": False}
        plain(process, args, *more, **named)

    def _handing_over(self, index: int, words: list[str]) -> str:
        """The code with which a new Python takes over."""
        file, self.started = self.folder / f"rank{index}.pickle", self.started + 1
        handed = line.answer, line.request, Assignment(index, words=tuple(words))
        file.write_bytes(pickle.dumps(handed))
        return (
            f"import sys; sys.path.append({str(PACKAGE.parent)!r}); import {__name__} as rank; "
            f"rank.take_over_from({str(file)!r}, {line.door.fileno()})"
        )


class _Rank:
    """In place of a process's function. It is called in a fork, and pickled for any other."""

    def __init__(self, launches: Launches, call: Callable[[int], object]) -> None:
        self.launches, self.call = launches, call

    def __call__(self, index: int) -> None:
        self.launches.run(index, partial(self.call, index))

    def __reduce__(self) -> tuple[Any, ...]:
        call, main = bytes(ForkingPickler.dumps(self.call)), self.launches.main
        return partial, (_spawned, line.answer, line.request, line.door, main, call)


def _with_index(function: Callable[..., object], args: tuple, index: int) -> object:
    return function(index, *args)


def _without_index(call: Program, index: int) -> object:
    return call()


def _joins_a_group(*functions: object) -> bool:
    """Whether one of the user's functions, or one that it names, starts a process group."""
    waiting, seen = list(functions), set[FunctionType]()
    while waiting:
        function = waiting.pop()
        function = function.func if isinstance(function, partial) else function
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if rank(function.__code__.co_filename) == USER:
            names = function.__code__.co_names
            if not _JOINING.isdisjoint(names):
                return True
            named = [function.__globals__.get(name) for name in names]
            holders = [each for each in named if isinstance(each, ModuleType | type)]
            waiting += named + [inspect.getattr_static(h, n, None) for h in holders for n in names]
    return False


def _take_over(answer: Any, request: Any, door: socket, assignment: Assignment) -> None:
    global assigned
    assigned = assignment
    serving.serve_as_rank(answer, request, door, assignment.number)
    os._exit(1)


def _spawned(
    answer: Any, request: Any, door: socket, main: dict[str, str], call: bytes, index: int
) -> None:
    def program() -> None:
        multiprocessing.spawn.prepare(main)
        pickle.loads(call)(index)

    _take_over(answer, request, door, Assignment(index, program))


def take_over_from(file: str, door: int) -> None:
    answer, request, assignment = pickle.loads(Path(file).read_bytes())
    _take_over(answer, request, socket(fileno=door), assignment)


def launch(count: int, program: Program) -> None:
    """Run it as so many ranks, as `torchrun --standalone` does."""
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    if count > 1 and "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id="none",
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
        start_method="fork" if sys.platform == "linux" else "spawn",
    )
    elastic_launch(config, operator.call)(program)
