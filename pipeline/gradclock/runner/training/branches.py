"""The branches of a script that it has come to again and again, and never taken."""

import ast
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gradclock.torch_ext.frames import shown

_TALKING = {"print", "format", "write", "info", "warning", "warn", "debug", "error", "exit", "item"}
_STEADY = {"isinstance", "hasattr", "is_available"}
_SETTINGS = re.compile(r"\b(args|opts?|options|cfg|conf|config|h?params|flags)\b", re.IGNORECASE)
_GUARDS = {"isnan", "isinf", "isfinite"}  # against a run that has failed


class _Code(NamedTuple):
    text: str
    names: frozenset[str]  # that it mentions


_branches: dict[tuple[str, bool], tuple[_Code, str]] = {}  # by test and outcome: its code and line
_outcomes = Counter[tuple[str, bool]]()
_definitions = defaultdict[str, set[_Code]](set)  # by name


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


def _names(code: ast.AST) -> frozenset[str]:
    return frozenset(filter(None, map(_name, ast.walk(code))))


def _called(code: ast.AST) -> set[str]:
    return {_name(node.func) for node in ast.walk(code) if isinstance(node, ast.Call)}


def _outside_loops(code: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(code):
        if not isinstance(node, ast.For | ast.While):
            yield node
            yield from _outside_loops(node)


def note_definitions(tree: ast.Module) -> None:
    """A file's functions and classes, and what it assigns outside of loops."""
    for node in _outside_loops(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names = [name]
            case ast.Assign(targets=[*_, target]) | ast.AnnAssign(target=target):
                names = [_name(part) for part in getattr(target, "elts", [target])]
            case ast.Call(func=ast.Attribute(attr="add_argument"), args=[*_, ast.Constant(flag)]):
                names = [str(flag).lstrip("-").replace("-", "_")]
            case _:
                continue
        for name in names:
            _definitions[name].add(_Code(ast.unparse(node), _names(node)))


def _is_steady(test: ast.expr, changed: set[str]) -> bool:
    """Whether it surely reads nothing but settings."""
    match test:
        case ast.Name(id=name):
            return name not in changed
        case ast.Attribute(value=holder) | ast.Subscript(value=holder):
            return bool(_SETTINGS.search(ast.unparse(holder))) and _name(test) not in changed
        case ast.Call(func=function):
            return _name(function) in _STEADY
    parts = (part for part in ast.iter_child_nodes(test) if isinstance(part, ast.expr))
    return all(_is_steady(part, changed) for part in parts)


def note(place: str, file: str, test: ast.If, changed: set[str]) -> bool:
    """Before it is rewritten. Returns whether it is worth following.

    `changed` are the names that the script changes as it goes.
    """
    if _called(test.test) & _GUARDS:
        return False
    may_change = not _is_steady(test.test, changed)
    for outcome, block in ((True, test.body), (False, test.orelse)):
        code = ast.Module(block, [])
        if may_change and _called(code) - _TALKING and not isinstance(block[-1], ast.Raise):
            line = f"{shown(file)}:{block[0].lineno}"
            _branches[place, outcome] = _Code(ast.unparse(code), _names(code)), line
    return any((place, outcome) in _branches for outcome in (True, False))


def decide(place: str, value: object) -> object:
    """What each such test goes through, once `rewriting` has been at it."""
    if torch.compiler.is_compiling():
        return value
    _outcomes[place, outcome := bool(value)] += 1
    return outcome


def _digest(code: _Code) -> str:
    """Of its text, and of the definitions of all that it names, however indirectly."""
    found, waiting = {code}, [code]
    while waiting:
        for name in waiting.pop().names & _definitions.keys():
            waiting += _definitions[name] - found
            found |= _definitions[name]
    return hashlib.sha256("\n".join(sorted(each.text for each in found)).encode()).hexdigest()


def by_code(with_what_it_uses: bool) -> dict[str, str]:
    """Every branch, with its line if it was never taken."""
    found: dict[str, str] = {}
    for (place, outcome), (code, line) in _branches.items():
        key = _digest(code) if with_what_it_uses else code.text
        was_missed = not _outcomes[place, outcome] and _outcomes[place, not outcome] > 1
        found[key] = line if was_missed else found.get(key, "")
    return found
