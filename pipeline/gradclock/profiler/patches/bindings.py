"""From an object that a loop uses to the code that builds it, and to a name for it there."""

import ast
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torch import nn

from gradclock.profiler.later import Later
from gradclock.profiler.parts import Makers
from gradclock.profiler.patches.rewrites import Uneditable
from gradclock.profiler.patches.source import Rewrites, Source, stored, within
from gradclock.profiler.upcoming import FUNCTIONS, word_of
from gradclock.runner.loops.roots import path_to

_GIVE_ITSELF = {"to", "cuda", "cpu", "eval", "train", "float", "double", "half", "requires_grad_"}
source_of = cache(Source)


class Made(NamedTuple):
    source: Source
    node: ast.Call


class Binding(NamedTuple):
    """After the statement, `name` is the object. With the rewrites in `naming`, it is so before."""

    source: Source
    statement: ast.stmt
    name: str
    naming: Rewrites | None = None

    def then(self, code: str) -> Rewrites:
        """In the code, `{0}` is the name."""
        if self.naming is not None:
            return self.naming + self.source.before(self.statement, code.format(self.name))
        return self.source.after(self.statement, code.format(self.name))


def _calls(makers: Makers, made: object) -> Iterator[Made]:
    """The user's that were running as it was built, innermost first."""
    for file, end in makers.calls(made):
        source = source_of(file)
        ending = (
            c for c in within(source.tree, ast.Call) if (c.end_lineno, c.end_col_offset) == end
        )
        if not (call := next(ending, None)):
            break
        yield Made(source, call)


def constructor(makers: Makers, made: object) -> Made:
    """The user's own call of its class."""
    call = next(_calls(makers, made), None) if makers.is_direct(made) else None
    if not call:
        raise Uneditable(f"your code does not call {type(made).__name__} itself")
    return call


def _with_chain(source: Source, call: ast.Call) -> ast.Call:
    """As in `Net().to(device)`."""
    match source.parents[call]:
        case ast.Attribute(attr=method) as attribute if method in _GIVE_ITSELF:
            if isinstance(outer := source.parents[attribute], ast.Call):
                return _with_chain(source, outer)
    return call


def _target(source: Source, value: ast.expr) -> ast.expr | None:
    """The variable or attribute that it is assigned to."""
    match source.statement(value):
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return dict(zip(values, targets, strict=False)).get(value)
        case ast.Assign(targets=[target], value=given) | ast.AnnAssign(target=target, value=given):
            return (
                target if given is value and isinstance(target, ast.Name | ast.Attribute) else None
            )
    return None


def _is_returned(source: Source, value: ast.expr) -> bool:
    if isinstance(source.parents[value], ast.Return):
        return True
    target, scope = _target(source, value), source.scope(value)
    last = scope.body[-1] if isinstance(scope, FUNCTIONS) else None
    returned = last.value if isinstance(last, ast.Return) else None
    return bool(target and returned and ast.unparse(returned) == ast.unparse(target))


def expression(makers: Makers, made: object) -> Made:
    """The outermost call that gives it, as a helper may also build others."""
    found = None
    for source, call in _calls(makers, made):
        found = Made(source, _with_chain(source, call))
        if not _is_returned(*found):
            break
    if not found:
        raise Uneditable(f"no line of yours builds its {type(made).__name__}")
    return found


def assigned(made: Made) -> Binding | None:
    if target := _target(*made):
        return Binding(made.source, made.source.statement(made.node), made.source.text(target))
    return None


def _path(name: str, value: object, wanted: nn.Module) -> str:
    holders = [(name, value)]
    if not isinstance(value, nn.Module | type):
        holders += [(f"{name}.{key}", x) for key, x in getattr(value, "__dict__", {}).items()]
    modules = ((root, holder) for root, holder in holders if isinstance(holder, nn.Module))
    paths = (path_to(r, path) for r, m in modules for path, x in m.named_modules() if x is wanted)
    return next(paths, "")


def names_of(later: Later, module: nn.Module) -> set[str]:
    """The expressions that give it in the running functions, such as `self.model`."""
    return {_path(name, value, module) for name, value in later.variables} - {""}


def _by_variable(later: Later, module: nn.Module) -> Binding | None:
    """Through a variable of a running function, after the last statement that set it."""
    for (file, line), variables in zip(later.lines[::-1], later.scopes[::-1], strict=True):
        source = source_of(file)
        paths = {name: _path(name, value, module) for name, value in variables.items()}
        for running in source.at(line, ast.stmt):
            outer = (n for n in (running, *source.around(running)) if isinstance(n, ast.stmt))
            blocks = (source.siblings(n)[0] for n in outer if not isinstance(n, FUNCTIONS))
            earlier = [s for block in blocks for s in block[::-1] if not isinstance(s, FUNCTIONS)]
            for name in sorted(filter(paths.get, paths), key=lambda name: len(paths[name])):
                if setter := next((each for each in earlier if name in stored(each)), None):
                    return Binding(source, setter, paths[name])
    return None


def _named_here(source: Source, value: ast.expr) -> Binding:
    """Just before its statement."""
    if not source.is_sure_to_run(value):
        raise Uneditable(f"the model at {source.place(value)} has no name")
    statement, name = source.statement(value), source.free_name("model")
    naming = source.before(statement, f"{name} = {source.text(value)}") + source.wrap(value, name)
    return Binding(source, statement, name, naming)


def as_returned(source: Source, factory: ast.FunctionDef) -> Binding | None:
    """A factory's model as it is handed over, so that none of its lines can undo an edit."""
    returns = [each for each in within(factory, ast.Return) if source.scope(each) is factory]
    match [each.value for each in returns]:
        case [ast.Tuple(elts=[model, *_])]:
            pass
        case [ast.Call(func=maker, args=[model, *_])] if word_of(maker) == "Workload":
            pass
        case _:
            return None
    if isinstance(model, ast.Name):
        return Binding(source, returns[0], model.id, naming=[])
    return None if isinstance(model, ast.Starred) else _named_here(source, model)


def binding(makers: Makers, later: Later | None, module: nn.Module) -> Binding:
    """One that has no name is given one."""
    if later and (found := _by_variable(later, module)):
        return found
    made = expression(makers, module)
    if later and any(loop in made.source.around(made.node) for loop, _ in later.loops):
        raise Uneditable(f"{made.source.place(made.node)} builds a model anew in each step")
    return assigned(made) or _named_here(*made)
