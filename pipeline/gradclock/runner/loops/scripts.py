"""Running a user's script as Python would, but guarded, and one step at a time."""

import linecache
import os
import runpy
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import dropwhile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradclock.errors import BadInput, counted
from gradclock.runner import checkouts, edits, notebooks, placeholders, sandbox
from gradclock.runner.cases import NOTEBOOK, PlannedCase, Target
from gradclock.runner.loops import limits
from gradclock.runner.loops.seeding import seed_new_generators
from gradclock.runner.loops.steps import Finished, Steps
from gradclock.runner.ranks import groups, launching
from gradclock.runner.ranks.launching import Program
from gradclock.runner.workers import variables
from gradclock.runner.workers.serving import line
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import LIBRARY, PACKAGE, USER, calling_line, rank, shown
from gradclock.torch_ext.heartbeat import beat
from gradclock.torch_ext.randomness import seed_all

# What the sandbox's errors look like in a traceback, and what to do about each.
_NO_OVERLAY = (
    " The kernel could not put an overlay over that path, as happens when it belongs to another "
    f"user or group. Write to a folder of your own, or set {sandbox.CHOICE}=redirect."
)
_ADVICE = {
    "Value too large for defined data type": _NO_OVERLAY,
    "Read-only file system": _NO_OVERLAY,
    "EOF when reading a line": (
        " It waits for input, and gets none here. Give it an argument after -- instead."
    ),
    "RANK": " If it needs the variables that torchrun sets, give ranks=1.",
}


def _failure(label: str, error: BaseException) -> Exception:
    if isinstance(error, SystemExit):
        if not error.code:
            return Finished()
        said = f"status {error.code}" if isinstance(error.code, int) else repr(str(error.code))
        return BadInput(f"{label} exited with {said}. Its own arguments go after --.")
    trace = traceback.TracebackException.from_exception(error)
    last = trace.stack[-1]
    is_ours = any(
        Path(last.filename).is_relative_to(PACKAGE / f) for f in ("profiler", "runner/training")
    )
    if is_ours and last.name not in ("items", "apply", "_compiled"):  # the script's own code
        text = "".join(trace.format(chain=False)).rstrip()
        return BadInput(f"gradclock failed as it followed {label}. Please report this.\n\n{text}")
    trace.stack[:] = [
        frame
        for frame in trace.stack
        if not Path(frame.filename).is_relative_to(PACKAGE) and "runpy" not in frame.filename
    ]
    trace.stack[:] = dropwhile(lambda frame: "distributed/elastic" in frame.filename, trace.stack)
    text = "".join(trace.format()).rstrip()
    advice = next((advice for sign, advice in _ADVICE.items() if sign in text), "")
    return BadInput(f"{label} failed.{advice}\n\n{text}")


def _where() -> str:
    caller = calling_line()
    return f" at {shown(caller[0])}:{caller[1]}" if caller else ""


def _refuse_calls(
    steps: Steps, functions: Iterable[Callable[..., Any]], what: str, advice: str
) -> None:
    """A call of one of these ends the script, with a message that names its line."""

    def refuse(*_: Any, **__: Any) -> None:
        steps.end(BadInput(f"{what}{_where()}, and {advice}"))

    sandbox.redirect.replace_everywhere(dict.fromkeys(functions, refuse))


def _refuse_data_parallel(steps: Steps, label: str) -> None:
    """With one device, `nn.DataParallel` makes no replicas, and is a plain call."""
    _refuse_calls(
        steps,
        [torch.nn.parallel.replicate],
        f"{label} runs its model on several GPUs with nn.DataParallel",
        "gradclock follows one. Put CUDA_VISIBLE_DEVICES=0 before the command.",
    )


def _refuse_late_variables(steps: Steps, label: str) -> None:
    """Torch is loaded already, so it would ignore these, and another program would be timed."""
    kind: Any = type(os.environ)
    assign = kind.__setitem__

    def checked(table: Any, name: str, value: str) -> None:
        assign(table, name, value)
        if variables.at_load.get(name, value) == value:
            return
        setter = rank(variables.asker(sys._getframe(1)).f_code.co_filename)
        # A library has imported torch by then, so plain Python's native code misses it too.
        matters = setter == USER or (setter == LIBRARY and name not in variables.NATIVE)
        if matters and line.is_ours and steps.is_in_the_loop:
            steps.end(
                BadInput(
                    f"{label} sets {name}{_where()}. Torch reads that as it loads, and gradclock "
                    f"loads torch before the script. Put {name}={shlex.quote(value)} before the "
                    "command."
                )
            )

    kind.__setitem__ = checked


def _allow_compiling() -> None:
    """What the script compiles by itself, with empty caches, may take `compile_timeout`."""

    def tell(is_compiling: bool) -> None:
        if line.is_ours:
            beat(is_compiling)

    def building(name: str) -> str:
        tell(True)
        return name

    private.on_compiling(tell)
    builders = [(function, 0, "name", building) for function in ("load", "load_inline")]
    sandbox.libraries.install({"torch.utils.cpp_extension": [*builders]})


def _run_notebook(file: str) -> None:
    """In its own folder, as Jupyter does. Its lines are those of its cells, one after another."""
    text = edits.sources[file].decode() if file in edits.sources else notebooks.source(Path(file))
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    os.chdir(os.path.dirname(file))
    sys.path.insert(0, os.getcwd())
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main)["display"] = print
    build = vars(runpy).get("compile", compile)  # a check puts its own there
    exec(build(text, file, "exec"), vars(main))


def _main(target: Target, argv: list[str]) -> None:
    sys.argv[:] = [target.label, *argv]
    if target.location.endswith(NOTEBOOK):
        _run_notebook(target.location)
    elif target.is_file:
        sys.path.insert(0, os.path.dirname(target.location))
        runpy.run_path(target.location, run_name="__main__")
    else:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target.location, run_name="__main__", alter_sys=True)


def _command(words: Sequence[str]) -> None:
    """Run what follows `python`."""
    name, *argv = words[words[0] == "-m" :]
    _main(Target(name, name if words[0] == "-m" else os.path.abspath(name)), argv)


def _outcome(steps: Steps, label: str, program: Program) -> Exception:
    """Why it ended. Once one rank has failed or was stopped, the others fail for want of it."""
    try:
        program()
    except BaseException as error:
        if steps.world.has(groups.CAUSE):
            return steps.world.read(groups.CAUSE)
        failure = _failure(f"Rank {line.number} of {label}" if line.is_rank else label, error)
        failure.__cause__ = error if limits.is_out_of_memory(error) else None
        return failure
    return Finished()


def _seed(seed: int) -> None:
    seed_all(seed)
    seed_new_generators(seed)


def _follow_ranks(planned: PlannedCase, steps: Steps, folder: Path) -> None:
    """Each has a seed of its own, as processes that nothing has seeded differ."""
    label = planned.target.label

    def run(number: int, program: Program) -> None:
        line.become_rank(number)
        _seed(planned.seed + number)
        steps.end(_outcome(steps, label, program))

    (launches := launching.Launches(folder, run)).watch()
    groups.supply_variables()
    groups.meet_in(folder, steps, launches, label)
    groups.refuse_uneven_joins(steps, label)
    steps.on_end = partial(groups.leave, steps.world)


def start(planned: PlannedCase, steps: Steps, folder: Path) -> None:
    """`steps.advance` then runs it. This process is the script's for good."""
    target, assigned = planned.target, launching.assigned
    argv = placeholders.filled(target.argv, planned.case)
    program: Program = partial(_main, target, argv)
    if assigned:  # it was started in the sandbox
        program = assigned.program or partial(_command, assigned.words)
    else:
        os.chdir(target.folder or ".")
    if target.tree:
        checkouts.enter(*target.tree)
    if not assigned:
        sandbox.protect(folder, target.location, argv)
        line.pid = os.getpid()  # under a watcher, it returns in a fork
        if target.is_launched:
            program = partial(launching.launch, planned.case.ranks, program)
    edits.use(dict(target.edit.sources))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _refuse_data_parallel(steps, target.label)
    _refuse_late_variables(steps, target.label)
    _allow_compiling()
    if torch.distributed.is_available():
        _follow_ranks(planned, steps, folder)
    _seed(planned.seed + line.number)
    steps.run(partial(_outcome, steps, target.label, program))


def too_few(label: str, taken: int, needed: int) -> BadInput:
    if not taken:
        return BadInput(
            f"{label} ended without a training step: its main thread called neither backward() "
            "nor autograd.grad(). Give it the arguments that make it train, after --. If it only "
            f"defines a factory, name that, as in {label}:build."
        )
    return BadInput(
        f"{label} ended after {counted(taken, 'step')}, and at least {needed} are needed. "
        "Give it more epochs or data, after --."
    )
