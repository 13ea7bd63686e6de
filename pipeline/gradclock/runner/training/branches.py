"""The branches of a script that the check has come to again and again, and never taken."""

import ast
from collections import Counter

import torch

from gradclock.torch_ext.frames import shown

_TALKING = {"print", "format", "write", "info", "warning", "warn", "debug", "error", "exit", "item"}
_branches: dict[tuple[str, bool], tuple[str, str]] = {}  # by test and outcome: its code and line
_outcomes = Counter[tuple[str, bool]]()


def _does_work(block: list[ast.stmt]) -> bool:
    calls = (node.func for each in block for node in ast.walk(each) if isinstance(node, ast.Call))
    names = {getattr(call, "attr", getattr(call, "id", "")) for call in calls}
    return bool(names - _TALKING) and not isinstance(block[-1], ast.Raise)


def note(place: str, file: str, test: ast.If) -> bool:
    """Before it is rewritten. Returns whether it is worth following."""
    for outcome, block in ((True, test.body), (False, test.orelse)):
        if _does_work(block):
            code = "\n".join(map(ast.unparse, block))
            _branches[place, outcome] = code, f"{shown(file)}:{block[0].lineno}"
    return any((place, outcome) in _branches for outcome in (True, False))


def decide(place: str, value: object) -> object:
    """What each such test goes through, once `rewriting` has been at it."""
    if torch.compiler.is_compiling():
        return value
    _outcomes[place, outcome := bool(value)] += 1
    return outcome


def by_code() -> dict[str, str]:
    """Every branch, with its line if it was never taken."""
    return {
        code: line * (not _outcomes[place, outcome] and _outcomes[place, not outcome] > 1)
        for (place, outcome), (code, line) in _branches.items()
    }
