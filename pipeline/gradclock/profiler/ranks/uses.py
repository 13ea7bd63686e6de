"""What the code does with a collective's result, as no operator shows where a number goes."""

import ast
import re
from collections.abc import Iterable, Iterator

from gradclock.profiler.upcoming import FUNCTIONS, is_users, loops_around, tree, word_of
from gradclock.torch_ext.frames import Line

_LOGS = re.compile(
    r"print\w*|log\w*|info|debug|write\w*|add_scalars?|set_(postfix|description)\w*|report"
)
_KEEPS = re.compile(r"append|extend|update|\w+_")  # a value in its object, or changes that in place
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


def _follow(statement: ast.stmt, held: set[str]) -> bool:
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
                return not _LOGS.fullmatch(word_of(function))
        case _:
            parts = (n for n in ast.iter_child_nodes(statement) if not isinstance(n, ast.stmt))
            return any(held & _variables(part) for part in parts)
    return False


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
    exchanged = set[str]()  # in place
    match _from_the_line(line) if is_users(line[0]) else []:
        case [ast.Expr(ast.Call(func=function)), *_] if _LOGS.fullmatch(word_of(function)):
            return True
        case [ast.Expr(ast.Call(ast.Attribute(keeper, "append" | "extend" | "update"))), *later]:
            held = _variables(keeper)
        case [ast.Expr(ast.Call(args=args)), *later]:
            held = exchanged.union(*map(_variables, args[:1]))
            exchanged |= held
        case [ast.Assign(targets=[target]) | ast.AugAssign(target=target), *later]:
            held = _variables(target)
        case _:
            return False
    holders, scope = set(held), _scope(line)
    for statement in later:
        if _follow(statement, held):
            return False
        holders |= held
    if any(_may_be_an_alias(name, scope) for name in holders - exchanged):
        return False
    return all(_is_private(name, scope) for name in holders)
