"""Finding the steps of a loop that is not ours, and pausing it between them.

The loop and the code that studies it are greenlets of one thread. So the controller reads as if it
called each step itself, and its tracers, modes and profilers hold while the step runs.
"""

import gc
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradclock import devices
from gradclock.errors import BadInput
from gradclock.results.records import COMMUNICATION
from gradclock.runner import clock
from gradclock.runner.loops.epochs import Passes
from gradclock.runner.loops.feeding import Feeding
from gradclock.runner.ranks.exchanges import Exchanges
from gradclock.runner.ranks.world import World
from gradclock.runner.sandbox import network
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import calling_line, shown
from gradclock.torch_ext.heartbeat import beat
from gradclock.torch_ext.patching import around
from gradclock.torch_ext.weights import held_by, leaves_of

Kind = TypeVar("Kind")
MOST_ACCUMULATED = 256  # backward passes, after which an optimizer is no longer waited for
_STALE = 16  # a phase of training is over when others have stepped this often since
_MOST_CLOSURES, _LONGEST_UPDATE_S = 25, 1.0  # LBFGS makes up to so many calls by default
_CAPTURED = (
    "The loop records its optimizer's step in a CUDA graph, and gradclock cannot see the steps "
    "that replay it. Run it without the graph, or explain a trace of it from torch.profiler."
)


class Ended(Exception):
    """The loop will take no more steps."""


class Finished(Ended):
    """Its script ran to its end."""


class Stopped(Ended):
    """It had been hurried on, and was about to use the network. Its argument is that line."""

    @property
    def place(self) -> str:
        file, line = self.args[0] or ("a library", 0)
        return f"{shown(file)}:{line}"


class Step(NamedTuple):
    seconds: float  # of the host
    shape: tuple[tuple[str, int], ...]  # how many batches, samples, backward passes and updates
    blocked: float = 0  # of those seconds, in exchanges with other ranks

    def number_of(self, what: str) -> int:
        return dict(self.shape).get(what, 0)


class Listener:
    """What happens in one step. It is told in the loop's own greenlet."""

    def start(self, frame: FrameType) -> None: ...

    def stop(self) -> None: ...

    def enter(self, phase: str, subject: Any) -> None:
        """`data` of a loader, `backward` from some tensors, `optimizer`, or its `closure`.

        Within any of these, there may be `communication`.
        """

    def leave(self, phase: str, result: Any) -> None: ...

    def steps_in_backward(self, optimizer: Optimizer) -> None: ...

    def may_validate(self) -> None: ...

    def validated(self) -> None:
        """All since `may_validate` was validation."""

    def cut_short(self, loader: object, taken: int, length: int) -> None:
        """A pass over it ends after so many of its batches."""


class Backward(NamedTuple):
    roots: Sequence[Tensor]
    targets: tuple[Any, ...]  # the tensors whose gradients the caller wants, if it named them

    @property
    def is_aimed(self) -> bool:
        return bool(self.targets)


def alive(kind: type[Kind]) -> list[Kind]:
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def held_by_any() -> set[Tensor]:
    """The weights of every optimizer in this process."""
    return {p for o in alive(Optimizer) if "param_groups" in vars(o) for p in held_by(o)}


class Steps:
    """A step ends when the rarest optimizer has stepped, or without one the rarest backward."""

    def __init__(
        self, now: Callable[[], float] = clock.now, finds_ends: bool = True, splits: bool = False
    ) -> None:
        """Without `finds_ends`, the loop itself calls `end_step`.

        With `splits`, each call of a closure is a step once an update has made very many.
        """
        self.splits, self.is_split, self.iterations = splits, False, Passes(now)
        self._closures, self.backwards, self._subjects = 0, 0, list[tuple[str, Any]]()
        self.now, self.finds_ends, self.thread = now, finds_ends, threading.get_ident()
        self.loop = self.controller = getcurrent()
        self.listener, self.device = Listener(), devices.named("cpu")
        self.ended: Exception | None = None
        self.history: list[Step] = []
        self.optimizers: list[Optimizer] = []  # those that stepped
        self.has_closure = False  # whether the latest optimizer to step was given one
        self._inside: list[str] = []
        self._counts, self.shape = Counter[object](), Counter[str]()
        self._latest: dict[object, int] = {}
        self._waits: bool | None = None  # for an optimizer
        self._began, self._next_beat = now(), 0.0
        self._is_guarded, self.feeding = False, Feeding(self)
        self.world, self.exchanges, self._hooks = World(), Exchanges(self), ExitStack()
        self._blocked, self._is_apart = 0.0, False
        self.on_end: Callable[[Exception], None] = lambda reason: None

    def connect(self, store: object, rank: int, size: int) -> None:
        """While `watching`: this loop is one of several ranks, which share that store."""
        self.world.connect(store, rank, size)
        self.iterations.may_cut_validation = size == 1
        self.exchanges.watch(self._hooks)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Each rank may take as many steps as it likes. At the end all catch up with the first."""

        def catch_up() -> bool:
            if is_behind := not self.ended and self.world.has(f"step/{len(self.history) + 1}"):
                with suppress(Ended):
                    self.advance()
            return is_behind

        self._is_apart = True
        try:
            yield
        finally:
            self._is_apart = False
        self.world.gather(None, meanwhile=catch_up)
        while catch_up():
            pass

    def advance(self, listener: Listener | None = None) -> Step:
        """Let the loop take one step."""
        self.resume(listener)
        return self.history[-1]

    def resume(self, listener: Listener | None) -> None:
        """Let the loop run until its step ends, or until the listener calls `suspend`."""
        if time.monotonic() > self._next_beat:  # seldom, as it wakes the coordinator
            beat()
            self._next_beat = time.monotonic() + 1
        if not self.ended:
            if self._is_apart:
                self.world.post(f"step/{len(self.history) + 1}")
            self.controller, self.listener = getcurrent(), listener or Listener()
            self.loop.switch()
        if self.ended:
            raise self.ended

    def suspend(self) -> None:
        """From the loop, within a step."""
        self.controller.switch()

    @property
    def has_optimizer(self) -> bool:
        """Whether an optimizer ends the steps, as opposed to a backward pass."""
        return bool(self._waits)

    @property
    def is_in_the_loop(self) -> bool:
        """Whether the caller is the loop's own code, and so may end it."""
        return getcurrent() is self.loop

    @property
    def phase(self) -> str:
        """The named one that is running, if any."""
        return next((phase for phase in reversed(self._inside) if phase), "")

    @property
    def is_between_phases(self) -> bool:
        return threading.get_ident() == self.thread and not self._inside

    @property
    def passes(self) -> int:
        """Backward passes for each update, in the latest step."""
        return max(
            1,
            sum(
                s.number_of("backward") // max(1, s.number_of("updates")) for s in self.history[-1:]
            ),
        )

    def is_usual(self, step: Step) -> bool:
        shapes = Counter(each.shape for each in self.history[1:][-24:])
        return shapes[step.shape] >= max(shapes.values(), default=0)

    def end(self, reason: Exception) -> None:
        """From the loop: `advance` raises this."""
        self.listener.stop()
        self.listener, self.ended = Listener(), self.ended or reason
        self.on_end(self.ended)
        self.world.end()
        self.controller.switch()

    def guard_the_network(self) -> None:
        """For a loop that we hurry on: at its end, it may upload what it has trained."""

        def stop() -> None:
            if self.is_in_the_loop:
                self.end(Stopped(calling_line()))

        if not self._is_guarded:
            network.cut_off(stop)
            self._is_guarded = True

    def end_step(self) -> None:
        """From the loop: `advance` returns, and the loop waits here for the next one."""
        seconds = self.now() - self._began
        self.listener.stop()
        self.history.append(Step(seconds, tuple(sorted(self.shape.items())), self._blocked))
        self.loop, self.listener = getcurrent(), Listener()
        self.controller.switch()
        self.shape, self.feeding.evaluated, self._blocked = Counter(), None, 0
        self.listener.start(sys._getframe())
        for phase, subject in self._subjects:  # the step begins inside them
            self.listener.enter(phase, subject)
        self._began = self.now()

    def _stepped(self, key: object) -> None:
        self._counts[key] += 1
        self._latest[key] = total = self._counts.total()
        current = [other for other in self._counts if total - self._latest[other] < _STALE]
        if self.finds_ends and min(reversed(current), key=self._counts.__getitem__) == key:
            self.end_step()

    def is_watched(self) -> bool:
        return threading.get_ident() == self.thread and self._inside[-1:] in ([], ["closure"])

    def _enter(self, phase: str, subject: Any) -> None:
        self.listener.enter(phase, subject)
        self._inside.append(phase)
        self._subjects.append((phase, subject))

    def _leave(self, result: Any = None) -> None:
        self._subjects.pop()
        self.listener.leave(self._inside.pop(), result)

    def within(self, phase: str, subject: Any, call: Callable[[], Kind]) -> Kind:
        """From the loop: make a call as this phase of the step."""
        self._enter(phase, subject)
        result = None
        try:
            return (result := call())
        finally:
            self._leave(result)

    @contextmanager
    def exchanging(self, subject: Any) -> Iterator[None]:
        """From the loop: this block is the phase `communication`."""
        self._enter(COMMUNICATION, subject)
        began = self.now()
        try:
            yield
        finally:
            self._blocked += self.now() - began
            self._leave()

    def _backward(self, plain: Any, outputs: Any, given: Any, *more: Any, **named: Any) -> Any:
        run = partial(plain, outputs, given, *more, **named)
        is_forward, targets = private.backward_options(more, named)
        is_forward = is_forward and (self.finds_ends or calling_line() is not None)  # or a method's
        roots = [root for root in outputs if isinstance(root, Tensor)]
        if is_forward or private.is_tracing() or not (roots and self.is_watched()):
            return run()
        self.device, self.feeding.evaluated = devices.at(roots[0].device), None
        if self.device.is_capturing():
            return run()
        if self._waits is None:
            held = held_by_any()  # under FSDP2 the graph has gathered copies of them
            self._waits = any(map(private.is_sharded, held)) or not held.isdisjoint(
                leaves_of(roots)
            )
        result = self.within(
            "backward", Backward(roots, targets), partial(self.exchanges.backward, roots, run)
        )
        self.shape["backward"] += 1
        self.backwards += 1
        if self.shape["backward"] >= MOST_ACCUMULATED and not self.optimizers:
            self._waits = False
        if not (self._waits or self._inside):
            self._stepped(calling_line())
        return result

    def _before_update(self, optimizer: Optimizer, args: Any, named: Any) -> Any:
        if self._inside[-1:] == ["backward"]:  # on a GPU, that is on another thread
            self._waits = False
            self.listener.steps_in_backward(optimizer)
        if threading.get_ident() != self.thread:
            return None
        if not self.is_watched():  # inside another's step, or inside backward
            self._inside.append("")
            return None
        if self.device.is_capturing():
            self.end(BadInput(_CAPTURED))
        self.has_closure = any(map(callable, [*args[1:2], named.get("closure")]))
        self._waits, self._closures = True, 0
        self._enter("optimizer", optimizer)

        def followed(closure: Any) -> Any:
            return partial(self._call, optimizer, closure) if callable(closure) else closure

        named = named | {key: followed(named[key]) for key in named.keys() & {"closure"}}
        return (args[0], *map(followed, args[1:2]), *args[2:]), named

    def _call(self, optimizer: Optimizer, closure: Callable[[], Kind]) -> Kind:
        result = self.within("closure", None, closure)
        self._closures += 1
        is_slow = self._closures > 2 and self.now() - self._began > _LONGEST_UPDATE_S
        if self.splits and not self.history and (is_slow or self._closures > _MOST_CLOSURES):
            self.is_split = True
        if self.is_split:
            self._note_stepped(optimizer)
            self.end_step()
        return result

    def _note_stepped(self, optimizer: Optimizer) -> None:
        if not self.optimizers:
            self._counts.clear()
        if all(optimizer is not other for other in self.optimizers):
            self.optimizers.append(optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() != self.thread or not self._inside:
            return
        if not self._inside[-1]:
            self._inside.pop()
            return
        self._leave(optimizer)
        self.shape["updates"] += 1
        self._note_stepped(optimizer)
        if not (self._inside or (self.is_split and self.has_closure)):
            self._stepped(id(optimizer))

    @contextmanager
    def watching(self) -> Iterator["Steps"]:
        with ExitStack() as stack:
            stack.enter_context(around(*private.backward_engine(), self._backward))
            stack.enter_context(self._hooks)
            self.feeding.watch(stack)
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            stack.enter_context(register_optimizer_step_post_hook(self._after_update))
            yield self

    def run(self, loop: Callable[[], Exception]) -> None:
        """Have `advance` start this loop, which returns why it ended."""
        self.loop = greenlet(lambda: self.end(loop()))
