"""What a loop's code builds up from round to round, and where it may leave early.

A skip leaves a sum or a list short. That is harmless if both sides build up the same things.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from gradclock.torch_ext.frames import Line

_GROWING = "append", "appendleft", "extend", "add", "push", "put", "pop", "popleft"
_functions: dict[str, list[ast.AST]] = defaultdict(list)  # the user's, by name
_loops: dict[str, list[ast.For | ast.While]] = defaultdict(list)  # by file


def note(tree: ast.Module, file: str) -> None:
    """Keep one of the user's files. A model's own state is compared as tensors."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name not in ("forward", "__init__"):
            _functions["" if node.name.startswith("__") else node.name].append(node)
        elif isinstance(node, ast.For | ast.While):
            _loops[file].append(node)


def _reached_from(code: list[ast.AST]) -> Iterator[ast.AST]:
    """Every node in this code, and in the functions that it names."""
    waiting, seen = code + _functions[""], set()
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            name = getattr(node, "id", None) or getattr(node, "attr", None)
            if name in _functions and name not in seen:
                seen.add(name)
                waiting += _functions[name]


def _total(node: ast.AST) -> str:
    """The variable that this statement or call builds up, if any."""
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node.target)
    if isinstance(node, ast.Assign):
        read = {ast.unparse(part) for part in ast.walk(node.value) if isinstance(part, ast.expr)}
        return target if (target := ast.unparse(node.targets[0])) in read else ""
    if isinstance(node, ast.Attribute) and node.attr in _GROWING:
        return ast.unparse(node)
    return ""


def _loop_at(line: Line) -> list[ast.AST]:
    """It is empty if the file holds none."""
    around = [loop for loop in _loops[line[0]] if loop.lineno <= line[1]]
    return [*sorted(around, key=lambda loop: loop.lineno)[-1:]]


def _exits(code: ast.AST, kinds: tuple[type, ...] = (ast.Break, ast.Return)) -> int:
    count = 0
    for part in ast.iter_child_nodes(code):
        if isinstance(part, ast.For | ast.While):
            count += _exits(part, (ast.Return,))
        elif not isinstance(part, ast.FunctionDef):
            count += 1 if isinstance(part, kinds) else _exits(part, kinds)
    return count


@cache
def exits_from(line: Line) -> int:
    """The `break` and `return` statements that leave the loop at this line."""
    return sum(map(_exits, _loop_at(line)))


@cache
def built_up_in(line: Line | None) -> frozenset[str]:
    """By the loop at this line. A library's loop may call any of the user's functions."""
    code = [function for some in _functions.values() for function in some]
    if line:
        code = _loop_at(line)
    return frozenset(filter(None, map(_total, _reached_from(code))))
