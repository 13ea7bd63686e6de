"""How many steps a paused script will take in all, as read from the loops around its step."""

import ast
import math
from collections.abc import Iterator, Sized
from contextlib import suppress
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, Dataset

from gradclock.profiler.upcoming import loops_around, users_frames, word_of
from gradclock.results.records import HORIZON
from gradclock.runner.loops.steps import Steps

_LONGEST = 1_000_000  # steps. A longer script is stopped by hand.
_WRAPPERS = "enumerate", "tqdm", "track", "reversed"  # as long as their first argument
_HARMLESS = "range", "len", "int", "min", "max", "ceil"


def _iterated(node: ast.expr, frame: FrameType) -> Any:
    """None if only a call of the user's could tell."""
    if isinstance(node, ast.Call) and node.args and word_of(node.func) in _WRAPPERS:
        return _iterated(node.args[0], frame)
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


def _loops(steps: Steps) -> Iterator[tuple[ast.stmt, FrameType]]:
    """Outermost first."""
    for frame in reversed(list(users_frames(steps.loop.gr_frame))):
        for loop in loops_around(frame.f_code.co_filename, frame.f_lineno):
            yield loop, frame


def _may_end_early(loop: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Break | ast.Return) or word_of(node) in ("exit", "quit")
        for node in ast.walk(loop)
    )


def _by_its_loops(steps: Steps) -> float:
    """A loader's pass takes an epoch's steps. Other rounds take as many as those so far did."""
    rounds, done, has_loop = 1, 0.0, False
    for loop, frame in _loops(steps):
        items = _iterated(loop.iter, frame) if isinstance(loop, ast.For) else None
        if isinstance(items, DataLoader):
            return rounds * steps.iterations.steps_in_an_epoch()
        if not (isinstance(items, Sized) and isinstance(loop, ast.For)):
            return 0
        value = frame.f_locals.get(word_of(loop.target))
        if isinstance(items, range) and type(value) is int and value in items:
            done = done * len(items) + items.index(value)
        else:
            done = math.nan
        rounds, has_loop = rounds * len(items), True
    is_the_users = has_loop and not steps.iterations.can_be_cut  # and not a library's, inside it
    return is_the_users * rounds * (1 if math.isnan(done) else len(steps.history) / (done + 1))


def steps_in_all(steps: Steps) -> int:
    """0 if that cannot be told, as for a `while` loop or a library's."""
    may_end_early = any(_may_end_early(loop) for loop, _ in _loops(steps))
    count = round(_by_its_loops(steps))
    return count if len(steps.history) <= count <= (HORIZON if may_end_early else _LONGEST) else 0
