"""`gradclock.observe`: the findings for a few steps of a loop in the caller's own process."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from greenlet import greenlet

from gradclock.errors import BadInput
from gradclock.profiler import fixes
from gradclock.profiler.charges import Site
from gradclock.profiler.diagnosis import diagnose
from gradclock.profiler.observer import LEAST_STEPS, Observer
from gradclock.profiler.ranks import joining
from gradclock.report import findings, terminal
from gradclock.results.axes import SCRIPT, Case
from gradclock.results.findings import Explanation, Finding, LineCost, RankCost
from gradclock.results.memory import Memory
from gradclock.runner.loops.steps import Ended, Steps
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import calling_line, shown

_blocks = itertools.count()  # so far. Every rank must enter each.


class Observation:
    """Filled in when its `with` block ends. Until then, or after too few steps, it raises."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._explanation: Explanation | None = None
        self._why_not = "observe() has its answer once the with block has ended. Read it there."

    def _explained(self) -> Explanation:
        if self._explanation is None:
            raise BadInput(self._why_not)
        return self._explanation

    @property
    def findings(self) -> list[Finding]:
        """Largest first."""
        return self._explained()["findings"]

    @property
    def lines(self) -> list[LineCost]:
        """Costliest first."""
        return self._explained()["lines"]

    @property
    def memory(self) -> Memory | None:
        """Its peak, what grows, and the `findings` of that. It takes about 8 steps."""
        return self._explained().get("memory")

    @property
    def ranks(self) -> list[RankCost]:
        """If there are several: each one's own work, its exchanges and its waiting."""
        return self._explained().get("ranks", [])

    @property
    def answer(self) -> str:
        return findings.summarise(self._explained()).text

    def __repr__(self) -> str:
        if self._explanation is None:
            return self._why_not
        said = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([terminal.explanation_as_text(self._explanation), *said, self.answer])


@contextmanager
def observe() -> Iterator[Observation]:
    """Watch 3 or more steps of your own training loop; about 20 give steadier times.

    The loop's results are unchanged, and nothing of ours is left when the block ends. In a job of
    several ranks, each must enter the block, and all get the same answer.

    >>> with gradclock.observe() as seen:
    ...     for inputs, targets in itertools.islice(loader, 20):
    ...         train_step(inputs, targets)
    >>> seen.findings, seen.lines
    """
    if sys.gettrace() and "gradclock" in getattr(sys.gettrace(), "__module__", ""):
        raise BadInput("observe() is already watching this loop. Use it once, and not in explain.")
    seen, steps = Observation(), Steps(splits=True)
    observer = Observer(steps, Site(*(calling_line() or ("", 0)), ""))
    outcome: list[bool | Exception] = []

    def study() -> None:
        try:
            steps.advance()
            outcome.append(observer.gather())
        except Exception as error:  # it must not surface inside the caller's step
            outcome.append(False if isinstance(error, Ended) else error)
        steps.world.end()  # or the other ranks would wait for this one's part

    with observer.watching():
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            store = dist.PrefixStore(f"gradclock{next(_blocks)}", private.default_store())
            steps.connect(store, dist.get_rank(), dist.get_world_size())
        greenlet(study).switch()
        try:
            yield seen
        finally:
            steps.end(Ended())
    explained, world = joining.join(observer, outcome[0] is True), steps.world
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    if explained is None:
        seen._why_not = (
            f"observe() saw {len(steps.history)} training steps, and needs {LEAST_STEPS} or more "
            "that are alike. Put more of the loop in its with block."
        )
        return
    if explained == world.rank:
        case = Case(shown(observer.default.file), "step", SCRIPT)
        found = diagnose(observer, case, fixes.kinds())
        seen._explanation, seen.warnings = found.settled(), found.warnings
        world.post("explanation", (seen._explanation, seen.warnings))
    else:
        seen._explanation, seen.warnings = world.read("explanation")
    world.part()
