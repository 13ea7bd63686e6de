"""The scores and margins by which a script chooses its best weights."""

import ast
import math
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from gradclock.runner.training import counters
from gradclock.runner.training.limits import last_names, stored_names
from gradclock.runner.training.variables import Variable, user_scopes

_OTHER_SCORE = 5e-3  # relative. Rounding can flip one sample of an accuracy.
_UNSET = 1e5  # a larger score only stands for infinity
_names: set[str] = set()  # a best score so far, and all else that is read in a test of it
_lists: set[str] = set()  # that may hold each epoch's score
_margins: set[float] = set()  # that are written out in such a test
_further: set[str] = set()  # the other tests beside it and in its branch, as of the time


def note(tree: ast.Module) -> None:
    """As in `if loss < best - delta: best = loss`, `best = min(best, loss)` or `argmin(losses)`."""
    for node in ast.walk(tree):
        match node:
            case ast.If(test=test, body=body):
                tests = (part for part in ast.walk(test) if isinstance(part, ast.Compare))
                parts = [part for each in tests for part in ast.walk(each)]
                if _note_best(parts, (each for each in body if isinstance(each, ast.Assign))):
                    within = (part for each in (test, *body) for part in ast.walk(each))
                    _further.update([ast.dump(part) for part in within if _is_a_test(part)][1:])
            case ast.Assign(value=ast.Call(func=ast.Name(id="min" | "max"), args=given)):
                _note_best(given, [node])
            case ast.Call(func=ast.Attribute(attr="argmin" | "argmax" | "index")):
                _lists.update(last_names(ast.walk(node)))


def _note_best(test: Sequence[ast.AST], assignments: Iterable[ast.Assign]) -> bool:
    """Returns whether this is such a test: one thing that it reads is set to another."""
    read, constants = last_names(test), [p.value for p in test if isinstance(p, ast.Constant)]
    is_best = False
    for each in assignments:
        targets = stored_names(*each.targets) & read
        sources = last_names(ast.walk(each.value)) & read
        if targets and sources - targets:
            _names.update(read - (sources - targets))
            _margins.update(value for value in constants if isinstance(value, float))
            is_best = True
    return is_best


def _is_a_test(node: ast.AST) -> bool:
    """Of an order or a period, unlike `best is None`."""
    match node:
        case ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), *_]):
            return True
        case ast.BinOp(left=left, op=ast.Mod()):
            return not isinstance(left, ast.Constant)  # or it fills in a text
    return False


def values(numbers: Sequence[Variable], best_scores: Sequence[Variable]) -> dict[str, float]:
    """By description."""
    chosen = counters.read(number for number in numbers if number.last_name in _names)
    found = {f"`{variable.name}`": value for variable, value in chosen.items()}
    scopes = user_scopes({})
    for variable in best_scores:
        score = variable.value(scopes)
        if score is None or isinstance(score, float | Tensor) and not getattr(score, "ndim", 0):
            found[f"`{variable.last_name}`"] = math.inf if score is None else float(score)
    for variable in (number for number in numbers if number.last_name in _lists):
        match variable.value(scopes):
            case [*_, float(latest)]:
                found[f"the last of `{variable.name}`"] = float(latest)
    found["the margin in its test of the best score"] = math.fsum(_margins)
    found["the number of further tests in its branch for the best score"] = float(len(_further))
    return found


def _shown(score: float) -> str:
    return f"{score:.4g}" if abs(score) < _UNSET else "unset"


def difference(ours: Mapping[str, float], theirs: Mapping[str, float]) -> str:
    """Two sides that go by other scores may choose alike in the check, and not in a real run."""
    for name in sorted(ours.keys() & theirs.keys()):
        own, other = ours[name], theirs[name]
        is_set = min(abs(own), abs(other)) < _UNSET and float in (type(own), type(other))
        if is_set and not math.isclose(own, other, rel_tol=_OTHER_SCORE):
            return f"{name} is {_shown(own)}, where the original's is {_shown(other)}"
    return ""
