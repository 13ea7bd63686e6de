"""The variables in which a script keeps its weights as it trains, to load or save them later.

A fault there may show only at the script's end, and only if the best epoch is not the last.
"""

import ast
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from gradclock.runner.training import counters
from gradclock.runner.training.limits import last_names
from gradclock.runner.training.messages import KeptWeights
from gradclock.runner.training.variables import Scope, Variable

_OTHER_SCORE = 5e-3  # relative. Rounding can flip one sample of an accuracy.
_UNSET = 1e5  # a larger score only stands for infinity
_given: set[str] = set()  # to `load_state_dict`, or to be saved after the loops
_included: set[str] = set()  # in what is so given
_saved_at_once: set[str] = set()  # within a loop
_assigned = defaultdict[str, set[str]](set)  # the values of each variable that changes, as code
_chosen: set[str] = set()  # those that only a branch assigns to
_choosers: set[str] = set()  # a best score so far, and all else that is read in a test of it
_aliases: set[str] = set()


def _within(tree: ast.Module, kinds: Any) -> set[ast.AST]:
    return {part for node in ast.walk(tree) if isinstance(node, kinds) for part in ast.walk(node)}


def _note_calls(tree: ast.Module) -> None:
    in_loops = _within(tree, ast.For | ast.While)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        called = "".join(last_names([call.func]))
        saves = "save" in called or called == "dump"
        if saves and call in in_loops:
            _saved_at_once.update(last_names(ast.walk(call)))
        elif saves or called == "load_state_dict":
            _given.update(last_names(call.args[:1]))
            _included.update(last_names(ast.walk(call)))


def _note_choosers(tree: ast.Module) -> None:
    """As in `if loss < best - delta: best = loss`, and in `best = min(best, loss)`."""
    for node in ast.walk(tree):
        match node:
            case ast.If(test=test, body=body):
                tests = (part for part in ast.walk(test) if isinstance(part, ast.Compare))
                read = last_names(part for each in tests for part in ast.walk(each))
                assigned = (each for each in body if isinstance(each, ast.Assign))
                _note_best(read, assigned)
            case ast.Assign(value=ast.Call(func=ast.Name(id="min" | "max"), args=given)):
                _note_best(last_names(given), [node])


def _note_best(read: set[str], assignments: Iterable[ast.Assign]) -> None:
    """One thing that is read must be set to another."""
    for each in assignments:
        targets, sources = last_names(_stored(each)) & read, last_names(ast.walk(each.value)) & read
        if targets and sources - targets:
            _choosers.update(read - (sources - targets))


def _stored(assignment: ast.Assign) -> list[ast.AST]:
    parts = (part for target in assignment.targets for part in ast.walk(target))
    return [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]


def note(tree: ast.Module, changed: set[str]) -> None:
    """One of the user's files, and the variables that its loops change."""
    _note_calls(tree)
    _note_choosers(tree)
    in_branches = _within(tree, ast.If)
    for assignment in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
        for name in last_names(_stored(assignment)) & changed:
            if name in last_names(assignment.targets):
                _assigned[name].add(ast.unparse(assignment.value))
            if assignment in in_branches and name not in last_names(ast.walk(assignment.value)):
                _chosen.add(name)


def note_aliases(
    scopes: Mapping[Scope, Mapping[str, Any]],
    tensors: Iterable[tuple[Variable, Tensor]],
    live: Container[int],
) -> None:
    """Find those that share memory with a model in training. `live` has its tensors' addresses."""
    kept = (_chosen & _included) - _saved_at_once
    for variable, tensor in tensors:
        if not variable.is_registered and tensor.data_ptr() in live:
            _aliases.update(kept & _keys(variable))
    for name, value in ((name, scope.get(name)) for name in kept for scope in scopes.values()):
        if isinstance(value, nn.Module) and any(p.grad is not None for p in value.parameters()):
            _aliases.add(name)


def is_put_aside(variable: Variable) -> bool:
    """Whether it is a loose tensor, or in a model that a branch sets, and so in none in use."""
    return not variable.is_registered or not _chosen.isdisjoint(_keys(variable))


def _keys(variable: Variable) -> set[str]:
    return {variable.root, *(link.key for link in variable.path)}


def choosers(numbers: Iterable[Variable]) -> dict[str, float]:
    """The values of those that decide which weights are the best."""
    chosen = (n for n in numbers if (n.path[-1].key if n.path else n.root) in _choosers)
    return {variable.name: value for variable, value in counters.read(chosen).items()}


def other_choice(ours: Mapping[str, float], theirs: Mapping[str, float]) -> str:
    """Two sides that go by other scores may choose alike in the check, and not in a real run."""
    for name in sorted(ours.keys() & theirs.keys()):
        own, other = ours[name], theirs[name]
        is_set = max(abs(own), abs(other)) < _UNSET and float in (type(own), type(other))
        if is_set and not math.isclose(own, other, rel_tol=_OTHER_SCORE):
            return f"`{name}` is {own:.4g}, and not {other:.4g}"
    return ""


def weights() -> KeptWeights:
    codes = sorted({f"`{code}`" for name in _given for code in _assigned[name]})
    return KeptWeights(" and ".join(codes), min(_aliases, default=""))
