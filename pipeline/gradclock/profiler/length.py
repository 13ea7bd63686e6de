"""How many steps a paused script will take, as read from the loops around its step."""

import ast
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from gradclock.profiler.upcoming import Upcoming, loops_around, users_frames, word_of
from gradclock.runner.loops.steps import Steps

_LONGEST = 1_000_000  # steps. A longer script is stopped by hand.
_WRAPPERS = "enumerate", "tqdm", "track"  # as long as their first argument
_HARMLESS = "range", "len", "int", "min", "max", "ceil"


class Length(NamedTuple):
    """In steps. 0 where the code does not tell."""

    in_all: int = 0
    lives: Mapping[str, int] = {}  # of the variables that an outer loop makes anew


class _Loop(NamedTuple):
    node: ast.stmt
    frame: FrameType


def _value(node: ast.expr, frame: FrameType) -> Any:
    """None if only a call of the user's could tell."""
    if isinstance(node, ast.Call) and node.args and word_of(node.func) in _WRAPPERS:
        return _value(node.args[0], frame)
    if isinstance(node, ast.Call) and word_of(node.func) == "trange":
        node = ast.Call(ast.Name("range", ast.Load()), node.args, [])
    if isinstance(node, ast.Call) and word_of(node.func) == "DataLoader":
        return DataLoader(Dataset())  # its length is known from its pass
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    if all(word_of(call.func) in _HARMLESS for call in calls):
        with suppress(Exception):  # a name may be gone by now
            value = eval(ast.unparse(node), frame.f_globals, dict(frame.f_locals))
            return getattr(value, "iterable", value)  # of a progress bar
    return None


def _may_end_early(loop: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Break | ast.Return) or word_of(node) in ("exit", "quit")
        for node in ast.walk(loop)
    )


def _steps_in(loops: Sequence[_Loop], steps: Steps, is_whole: bool = False) -> int:
    """A loader's pass takes an epoch's steps. Other rounds take as many as those so far did."""
    rounds, done, counters = 1, 0.0, set[str]()
    for node, frame in loops:
        if not isinstance(node, ast.For) or _may_end_early(node):
            return 0
        items, value = _value(node.iter, frame), frame.f_locals.get(word_of(node.target))
        if isinstance(items, DataLoader):
            return round(rounds * steps.iterations.steps_in_an_epoch())
        if not counters.isdisjoint(filter(None, map(word_of, ast.walk(node.iter)))):
            return 0
        if isinstance(items, range):
            is_counted = type(value) is int and value in items
            done = done * len(items) + (items.index(value or 0) if is_counted else math.nan)
        elif isinstance(items, Sized) and node is loops[-1].node:
            done = math.nan
        else:  # its rounds may differ in length, as stages or phases do
            return 0
        rounds *= len(items)
        counters.add(word_of(node.target))
    if not loops or steps.iterations.can_be_cut:  # a library's loop runs inside these
        return 0
    return round(rounds * (len(steps.history) / (done + 1) if is_whole and done >= 0 else 1))


def _made_anew(loop: _Loop, inner: _Loop, frames: Sequence[FrameType]) -> Iterator[str]:
    """The variables that each round binds before the inner loop, or that its callees own."""
    for node in ast.walk(loop.node):
        is_before = inner.frame is not loop.frame or getattr(node, "lineno", 0) < inner.node.lineno
        if isinstance(node, ast.Assign) and is_before:
            names = {each.id for each in node.targets if isinstance(each, ast.Name)}
            yield from names - set(map(word_of, ast.walk(node.value)))
    place = frames.index(loop.frame) + 1
    outer = {name for frame in frames[:place] for name in (*frame.f_locals, *frame.f_globals)}
    for frame in frames[place : frames.index(inner.frame) + 1]:
        given = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        yield from frame.f_locals.keys() - outer - set(given)


def length_of(steps: Steps, code: Upcoming) -> Length:
    frames = list(users_frames(steps.loop.gr_frame))[::-1]
    loops = [_Loop(n, f) for f in frames for n in loops_around(f.f_code.co_filename, f.f_lineno)]
    in_all = 0 if code.next_training() else _steps_in(loops, steps, is_whole=True)
    lives: dict[str, int] = {}
    for depth in range(1, len(loops)):
        if 0 < (life := _steps_in(loops[depth:], steps)) <= _LONGEST:
            lives |= dict.fromkeys(_made_anew(loops[depth - 1], loops[depth], frames), life)
    return Length(in_all if len(steps.history) <= in_all <= _LONGEST else 0, lives)
