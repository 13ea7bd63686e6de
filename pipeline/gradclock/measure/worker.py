"""A worker process: it runs the user's code, one request at a time."""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gradclock.errors import BadInput, Skipped, Unsupported, Wrong, summary
from gradclock.measure import devices, heartbeat
from gradclock.measure.trial import Trial
from gradclock.methods.reasons import fault, is_fault, why_not
from gradclock.specs import Entry, Sampling
from gradclock.workloads.frames import located

_trials: dict[Any, Trial] = {}


def prepare(
    seat: Any, entry: Entry, sampling: Sampling, scratch: Path, first: bool, follows: bool
) -> dict[str, Any]:
    trial = Trial(entry, sampling, scratch, follows)
    facts = trial.prepare(first)
    _trials[seat] = trial
    return facts


def on_trial(seat: Any, action: str, *args: Any) -> Any:
    return getattr(_trials[seat], action)(*args)


def settle(seat: Any) -> None:
    """Drop the checks' garbage, and keep what is left out of the collections during timing."""
    gc.collect()
    gc.freeze()


def _is_a_choice(entry: Entry) -> bool:
    """Whether the case runs the model in another way than the user's own code does."""
    method, case = entry.method, entry.case
    if not method.target:
        return method.compile or method.graph
    plain = case.device, case.layout, case.precision
    return method.name not in ("backward", "dataloader") or plain != ("cpu", "as_built", "as_built")


def outcome(error: BaseException, entry: Entry | None) -> tuple[str, str]:
    if devices.is_out_of_memory(error):
        return "out_of_memory", f"{summary(error, 200).rstrip('.')}. Lower batch_size."
    if isinstance(error, BadInput):
        return "crashed", str(error)
    if isinstance(error, Skipped):
        return "skipped", str(error)
    if isinstance(error, Wrong):
        return "wrong", f"{error.opening}: {error}."
    if isinstance(error, Unsupported):
        return "unsupported", str(error)
    if is_fault(error):
        return "crashed", fault(error)
    if entry and _is_a_choice(entry):
        return "unsupported", why_not(error, entry.case.quantity, entry.method.name)
    return "crashed", located(error)


def serve(connection: Connection) -> None:
    """Answer requests until the coordinator hangs up."""
    with suppress(OSError):  # when memory runs out, the kernel should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    cwd, path, environment, log = connection.recv()
    os.chdir(cwd)
    os.environ.update(environment)
    sys.path[:], sys.argv[1:], sys.dont_write_bytecode = path, [], True
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    warnings.simplefilter("ignore")
    heartbeat.listeners.append(lambda compiling: connection.send(("beat", compiling)))
    while True:
        try:
            name, args, entry = connection.recv()
        except EOFError:
            return
        try:
            function: Callable[..., Any] = resolve_name(name) if ":" in name else globals()[name]
            connection.send(("done", function(*args)))
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            connection.send(("failed", outcome(error, entry)))
