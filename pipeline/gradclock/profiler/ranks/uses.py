"""What the code does with a collective's result, as no operator shows where a number goes."""

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from inspect import ismodule

from gradclock.profiler.upcoming import FUNCTIONS, is_users, loops_around, tree, word_of
from gradclock.torch_ext.frames import Line

_LOGS = re.compile(
    r"print\w*|log\w*|info|debug|write\w*|add_scalars?|set_(postfix|description)\w*|report"
)
_KEEPS = re.compile(r"append|extend|update|\w+_")  # a value in its object, or changes that in place
_VIEWS = re.compile(r"view\w*|reshape|flatten|narrow|select|split|chunk|unbind|detach|numpy")
_SCOPES = *FUNCTIONS, ast.Lambda


def _variables(node: ast.AST) -> set[str]:
    """As they are written, such as `self.total`, without what is called."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner)):
            parts = [owner, *node.args, *node.keywords]
            return set().union(*map(_variables, parts)) - {"torch", "dist", "self"}
        case ast.Name() | ast.Attribute():
            return {ast.unparse(node)}
    return set().union(*map(_variables, ast.iter_child_nodes(node)))


def _holds(node: ast.stmt, number: int) -> bool:
    return node.lineno <= number <= (node.end_lineno or 0)


def _scope(line: Line) -> ast.AST:
    """Its innermost function, or else its file."""
    file, number = line
    functions = [n for n in ast.walk(tree(file)) if isinstance(n, FUNCTIONS) and _holds(n, number)]
    return functions[-1] if functions else tree(file)


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Without what is inside its functions."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _own_nodes(node)


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _parameters(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.arg for node in nodes if isinstance(node, ast.arg)}


def _reads_from_outside(function: ast.AST, name: str) -> bool:
    nodes = list(ast.walk(function))
    is_used = any(isinstance(node, ast.Name) and node.id == name for node in nodes)
    return is_used and name not in _bound(nodes) | _parameters(nodes)


def _from_the_line(line: Line) -> list[ast.stmt]:
    """Its statement, the later ones of its function, and those that its loop comes back to."""
    number = line[1]
    statements = sorted(
        (node for node in ast.walk(_scope(line)) if isinstance(node, ast.stmt)),
        key=lambda node: node.lineno,
    )
    own = [node for node in statements if _holds(node, number)][-1:]
    first = min((loop.lineno for loop in loops_around(*line)), default=number)
    again = [node for node in statements if first <= node.lineno < number and node not in own]
    return [*own, *(node for node in statements if node.lineno > number), *again]


def _definitions(name: str, file: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    """The user's functions and methods of that name."""
    loaded = (vars(m).get("__file__") for m in list(sys.modules.values()) if ismodule(m))
    files = {file, *(each for each in loaded if isinstance(each, str) and is_users(each))}
    nodes = (node for each in files for node in ast.walk(tree(each)))
    return [node for node in nodes if isinstance(node, FUNCTIONS) and node.name == name]


def _only_logs(function: ast.expr, file: str, callers: tuple[str, ...] = ()) -> bool:
    """A library's goes by its name. One of the user's must also keep nothing that it is given."""
    if not _is_named_as_a_log(function):
        return False
    if (name := word_of(function)) in callers:
        return True
    logs = partial(_only_logs, file=file, callers=(*callers, name))
    for own in _definitions(name, file):
        given = _parameters(ast.walk(own.args)) - {"self"}
        body = (node for node in ast.walk(own) if isinstance(node, ast.stmt) and node is not own)
        holders = _holders(given, sorted(body, key=lambda node: node.lineno), logs)
        if holders is None or not all(_is_private(each, own) for each in holders - given):
            return False
    return True


def _is_named_as_a_log(function: ast.expr) -> bool:
    return bool(_LOGS.fullmatch(word_of(function)))


def _follow(statement: ast.stmt, held: set[str], logs: Callable[[ast.expr], bool]) -> bool:
    """Update the variables that hold the result. Returns whether it may steer anything here."""
    match statement:
        case ast.Assign(targets=targets, value=value):
            names = set().union(*map(_variables, targets))
            (held.update if held & _variables(value) else held.difference_update)(names)
        case ast.AugAssign(target=target, value=value):
            held.update(_variables(target) if held & _variables(value) else ())
        case ast.Expr(ast.Call(func=function) as call) if held & _variables(call):
            if isinstance(function, ast.Attribute) and _KEEPS.fullmatch(function.attr):
                held.update(_variables(function.value))
            else:
                return not logs(function)
        case _:
            parts = (n for n in ast.iter_child_nodes(statement) if not isinstance(n, ast.stmt))
            return any(held & _variables(part) for part in parts)
    return False


def _holders(
    first: set[str], statements: Iterable[ast.stmt], logs: Callable[[ast.expr], bool]
) -> set[str] | None:
    """All the variables that a value passes through, or None if it may steer anything."""
    held, holders = set(first), set(first)
    for statement in statements:
        if _follow(statement, held, logs):
            return None
        holders |= held
    return holders


def _viewed(node: ast.expr) -> set[str]:
    """The variables whose memory its value may share."""
    match node:
        case ast.Call(ast.Attribute(owner, method)) if _VIEWS.fullmatch(method):
            return _viewed(owner)
        case ast.Subscript(owner) | ast.Attribute(owner, "data"):
            return _viewed(owner)
        case ast.Tuple(items) | ast.List(items) | ast.Dict(values=items):
            return set().union(*map(_viewed, items))
    return _variables(node) if isinstance(node, ast.Name | ast.Attribute) else set()


def _with_views(names: set[str], scope: ast.AST) -> set[str]:
    """A collective that writes to a tensor also changes its views and its base."""
    found = set(names)
    for node in _own_nodes(scope):
        match node:
            case ast.Assign([ast.Name() | ast.Attribute() | ast.Tuple() as target], value):
                bases = _viewed(value)
                if bases and names & (shared := bases | _variables(target)):
                    found |= shared
    return found if found == names else _with_views(found, scope)


def _is_private(name: str, scope: ast.AST) -> bool:
    """Whether it is a variable of this scope that no other function can read."""
    nodes = list(_own_nodes(scope))
    declared = (node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal))
    is_shared = any(name in node.names for node in declared) or name in _parameters(nodes)
    inner = (node for node in nodes if isinstance(node, _SCOPES))
    is_shared |= any(_reads_from_outside(function, name) for function in inner)
    return name in _bound(nodes) and not is_shared


def _may_be_an_alias(name: str, scope: ast.AST) -> bool:
    """Whether it may stand for a part of another object, as for an optimizer's group."""
    for node in _own_nodes(scope):
        match node:
            case ast.For(target=target) | ast.Assign([target], ast.Attribute() | ast.Subscript()):
                if name in _bound(ast.walk(target)):
                    return True
    return False


def is_only_logged(line: Line) -> bool:
    """False where the code does not show that, as when the result is returned or put on `self`."""
    if not is_users(line[0]):
        return False
    scope, logs = _scope(line), partial(_only_logs, file=line[0])
    exchanged = set[str]()  # in place
    match _from_the_line(line):
        case [ast.Expr(ast.Call(func=function)), *_] if _is_named_as_a_log(function):
            return logs(function)
        case [ast.Expr(ast.Call(ast.Attribute(keeper, "append" | "extend" | "update"))), *later]:
            held = _variables(keeper)
        case [ast.Expr(ast.Call(args=args)), *later]:
            held = exchanged = _with_views(set().union(*map(_variables, args[:1])), scope)
        case [ast.Assign(targets=[target]) | ast.AugAssign(target=target), *later]:
            held = _variables(target)
        case _:
            return False
    holders = _holders(held, later, logs)
    if holders is None or any(_may_be_an_alias(name, scope) for name in holders - exchanged):
        return False
    return all(_is_private(name, scope) for name in holders)
