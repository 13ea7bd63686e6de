"""The variables in which a script keeps its weights as it trains, to load or save them later.

A fault there may show only at the script's end, and only if the best epoch is not the last.
"""

import ast
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from gradclock.runner.training.limits import last_names, stored_names
from gradclock.runner.training.messages import KeptWeights
from gradclock.runner.training.variables import Scope, Variable

_given: set[str] = set()  # to `load_state_dict`, or to be saved after the loops
_included: set[str] = set()  # in what is so given
_saved_at_once: set[str] = set()  # within a loop
_assigned = defaultdict[str, set[str]](set)  # the values of each variable that changes, as code
_chosen: set[str] = set()  # those that only a branch assigns to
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


def note(tree: ast.Module, changed: set[str]) -> None:
    """One of the user's files, and the variables that its loops change."""
    _note_calls(tree)
    in_branches = _within(tree, ast.If)
    for assignment in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
        for name in stored_names(*assignment.targets) & changed:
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


def weights() -> KeptWeights:
    codes = sorted({f"`{code}`" for name in _given for code in _assigned[name]})
    return KeptWeights(" and ".join(codes), min(_aliases, default=""))
