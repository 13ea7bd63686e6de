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
_sets: dict[tuple[str, bool], Counter[str]] = {}  # what each branch assigns to, and how often
_stores, _reads = Counter[str](), Counter[str]()  # in all files. Only reads that may come again.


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


def _mentions(code: ast.AST, context: type[ast.expr_context]) -> list[ast.AST]:
    return [n for n in ast.walk(code) if _name(n) and isinstance(getattr(n, "ctx", None), context)]


def note_uses(tree: ast.Module) -> None:
    """Count a file's assignments to each name, and its reads that may run again and again."""
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    repeated = [*loops, *(each for each in functions if {*ast.walk(each)}.isdisjoint(loops))]
    _reads.update(map(_name, {node for code in repeated for node in _mentions(code, ast.Load)}))
    _stores.update(map(_name, _mentions(tree, ast.Store)))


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
        if may_change and (stored := _mentions(code, ast.Store)):
            _sets[place, outcome] = Counter(map(_name, stored))
    return any((place, side) in noted for noted in (_branches, _sets) for side in (True, False))


def decide(place: str, value: object) -> object:
    """What each such test goes through, once `rewriting` has been at it."""
    if torch.compiler.is_compiling():
        return value
    _outcomes[place, outcome := bool(value)] += 1
    return outcome


def _was_missed(place: str, outcome: bool) -> bool:
    return not _outcomes[place, outcome] and _outcomes[place, not outcome] > 1


def idle_settings() -> dict[str, int]:
    """How many places read each variable that, once it is set, only a missed branch changes."""
    missed = sum((names for branch, names in _sets.items() if _was_missed(*branch)), Counter())
    idle = (name for name, count in missed.items() if _stores[name] - count == 1)
    return {f"the number of places that read `{name}`": _reads[name] for name in idle}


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
        found[key] = line if _was_missed(place, outcome) else found.get(key, "")
    return found
