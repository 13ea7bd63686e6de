"""The limits in a script's tests and clamps that no step has reached yet, such as a patience.

Two scripts that differ in one may part ways in steps that the check did not run.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradclock.runner.training.variables import Variable

_NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(?:e[-+]?\d+)?")
_CLAMPS = {"clamp", "clamp_", "clamp_min", "clamp_min_", "clamp_max", "clamp_max_", "clip", "clip_"}
_BOUNDS = _CLAMPS | {"min", "max", "minimum", "maximum"}  # each hides a comparison
_TYPED_DIGITS = 4  # a float with more was computed, as a time or a loss is


@dataclass
class _Comparison:
    """One in the user's code."""

    subject: str  # its left side's code
    code: str
    names: set[str]  # that it reads, but for counters
    may_change: bool  # whether it reads something that the script changes as it goes
    runs: int = 0
    limits: set[int] = field(default_factory=set)  # its right side's values, if they are whole
    outcomes: set[bool] = field(default_factory=set)
    is_open: bool = True  # whether its limit may still lie ahead


_comparisons: dict[str, _Comparison] = {}  # by its place in the code, or a bound by its code
_gradient_clamps: set[str] = set()
clamps_by_line: dict[tuple[str, int], str] = {}  # their code


def last_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The last part of each, as `patience` is of `args.patience` and of `config["patience"]`."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            names.add(str(node.slice.value))
    return names


def stored_names(*code: ast.AST) -> set[str]:
    """The last names of all that it assigns to."""
    parts = (part for each in code for part in ast.walk(each))
    return last_names(part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store))


def _takes_an_extreme_of_two(call: ast.Call) -> bool:
    match call:
        case ast.Call(func=ast.Attribute(attr="minimum" | "maximum", value=holder)):
            return ast.unparse(holder) not in ("np", "numpy")
        case ast.Call(func=ast.Attribute(attr="min" | "max"), args=[_, other]):
            return not isinstance(other, ast.Constant | ast.UnaryOp)  # or it is a dimension
    return False


class Source:
    """One of the user's files, before it is rewritten."""

    def __init__(self, tree: ast.Module, file: str) -> None:
        self.file = file
        self.changed: set[str] = set()  # by a loop, or by a function that may be called in one
        self.counters: set[str] = set()
        self.may_change: set[str] = set()  # also: local variables, and objects whose methods run
        for node in ast.walk(tree):
            if isinstance(node, ast.For | ast.While | ast.AugAssign):
                self.changed |= stored_names(node)
            elif isinstance(node, ast.FunctionDef) and node.name != "__init__":
                kept = (part for part in ast.walk(node) if isinstance(part, ast.Attribute))
                self.changed |= last_names(part for part in kept if isinstance(part.ctx, ast.Store))
                if node.name != "main":
                    self.may_change |= stored_names(node)
            match node:
                case ast.Call(func=ast.Attribute(value=ast.Name(id=name))):
                    self.may_change.add(name)
                case ast.For(target=target) | ast.AugAssign(target=target, op=ast.Add()):
                    self.counters |= stored_names(target)
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            if last_names([call.func]) & _BOUNDS:
                self._note_bound(call)

    def _note_bound(self, call: ast.Call) -> None:
        code, names = ast.unparse(call), last_names(ast.walk(call))
        is_clamp = bool(last_names([call.func]) & _CLAMPS)
        may_change = is_clamp or bool(names & self.changed)
        _comparisons[code] = _Comparison("", code, names - self.counters, may_change)
        if is_clamp or _takes_an_extreme_of_two(call):
            lines = range(call.lineno, (call.end_lineno or 0) + 1)
            clamps_by_line.update({(self.file, line): code for line in lines})
        if is_clamp and "grad" in names:
            _gradient_clamps.add(code)

    def note(self, place: str, test: ast.Compare) -> None:
        names = last_names(ast.walk(test))
        subject = "" if isinstance(test.left, ast.Constant) else ast.unparse(test.left)
        may_change = bool(names & self.changed)
        comparison = _Comparison(subject, ast.unparse(test), names - self.counters, may_change)
        _comparisons[place] = comparison


def gradient_clamps() -> int:
    return len(_gradient_clamps)


def note_run(place: str, outcome: Any, limit: int | None) -> None:
    """`limit` is the right side, if both are whole numbers. One of floats is never settled."""
    if not (test := _comparisons.get(place)) or not test.is_open:
        return
    if limit is None:
        test.is_open = not getattr(outcome, "ndim", 0)
    else:
        test.runs += 1
        test.limits.add(limit)
        test.outcomes.add(bool(outcome))
        test.is_open = len(test.outcomes) == 1


def as_typed(found: Iterable[tuple[Variable, Any]]) -> dict[Variable, float]:
    """Those of the script's variables whose value is a number that a person may have set."""
    return {
        variable: value
        for variable, value in found
        if type(value) is int
        or (type(value) is float and float(f"{value:.{_TYPED_DIGITS}g}") == value)
    }


def unreached(first_values: Mapping[Variable, float]) -> dict[str, object]:
    """By description. `first_values` are those of the script's variables at its first update."""
    found: dict[str, object] = {}
    names, written = set[str](), defaultdict[str, set[str]](set)
    for test in _comparisons.values():
        if test.is_open and test.subject and test.runs > 1 and len(test.limits) == 1:
            found[f"the limit for `{test.subject}`"] = min(test.limits)
        if test.is_open and test.may_change:
            names |= test.names
            written[_NUMBER.sub("N", test.code)].add(f"`{test.code}`")
    for shape, codes in written.items():
        found[f"its `{shape}`"] = " and ".join(sorted(codes))
    for variable, value in first_values.items():
        if variable.last_name in names:
            found[f"`{variable.name}`"] = value
    return found
