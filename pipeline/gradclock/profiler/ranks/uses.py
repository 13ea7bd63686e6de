"""What the code does with a collective's result, as no operator shows where a number goes."""

import ast
import re

from gradclock.profiler.upcoming import FUNCTIONS, is_users, loops_around, tree, word_of
from gradclock.torch_ext.frames import Line

_LOGS = re.compile(
    r"print\w*|log\w*|info|debug|write\w*|add_scalars?|set_(postfix|description)\w*|report"
)
_KEEPS = re.compile(r"append|extend|update|\w+_")  # a value in its object, or changes that in place


def _variables(node: ast.AST) -> set[str]:
    """As they are written, such as `self.total`, without what is called."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner)):
            parts = [owner, *node.args, *node.keywords]
            return set().union(*map(_variables, parts)) - {"torch", "dist", "self"}
        case ast.Name() | ast.Attribute():
            return {ast.unparse(node)}
    return set().union(*map(_variables, ast.iter_child_nodes(node)))


def _from_the_line(line: Line) -> list[ast.stmt]:
    """Its statement, the later ones of its function, and those that its loop comes back to."""
    file, number = line

    def holds(node: ast.stmt) -> bool:
        return node.lineno <= number <= (node.end_lineno or 0)

    functions = [n for n in ast.walk(tree(file)) if isinstance(n, FUNCTIONS) and holds(n)]
    scope = functions[-1] if functions else tree(file)
    statements = sorted(
        (node for node in ast.walk(scope) if isinstance(node, ast.stmt)), key=lambda n: n.lineno
    )
    own = [node for node in statements if holds(node)][-1:]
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


def is_only_logged(line: Line) -> bool:
    """False where the code does not show that, as when the result is returned."""
    match _from_the_line(line) if is_users(line[0]) else []:
        case [ast.Expr(ast.Call(func=function)), *_] if _LOGS.fullmatch(word_of(function)):
            return True
        case [ast.Expr(ast.Call(args=args)), *later]:
            held = set[str]().union(*map(_variables, args[:1]))
        case [ast.Assign(targets=[target]) | ast.AugAssign(target=target), *later]:
            held = _variables(target)
        case _:
            return False
    return not any(_follow(statement, held) for statement in later)
