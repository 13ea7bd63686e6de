"""Compiling the user's code so that its loops, branches and tests of numbers go through ours."""

import ast
import re
import runpy
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from gradclock.runner.training import branches, counters, kept, limits, loops, scores, totals
from gradclock.torch_ext.frames import USER, rank
from gradclock.torch_ext.patching import around, replaced

_FOLLOW, _FOREVER, _APPLY = "__gradclock_follow__", "__gradclock_forever__", "__gradclock_apply__"
_DECIDE = "__gradclock_decide__"
_IMPORT = f"""
from {branches.__name__} import decide as {_DECIDE}
from {loops.__name__} import FOREVER as {_FOREVER}, follow as {_FOLLOW}
from {counters.__name__} import apply as {_APPLY}
"""
_OPERATORS: dict[type, str] = {
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.In: "in",
}
_COMPILERS = re.compile("jit|vectorize|compile|script")  # as decorators. They cannot call us.


def _applied(place: str, node: ast.expr, kind: ast.AST, *operands: ast.expr) -> ast.AST:
    if type(kind) not in _OPERATORS:
        return node
    words = map(ast.Constant, (place, _OPERATORS[type(kind)]))
    return ast.copy_location(ast.Call(ast.Name(_APPLY, ast.Load()), [*words, *operands], []), node)


class _Following(ast.NodeTransformer):
    def __init__(self, file: str, source: limits.Source) -> None:
        self.file, self.source, self.tests = file, source, 0

    def _place(self) -> str:
        self.tests += 1
        return f"{self.file}:{self.tests}"

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _applied(self._place(), node, node.op, node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.source.note(place := self._place(), node)
        self.generic_visit(node)
        if len(node.ops) > 1:
            return node
        return _applied(place, node, node.ops[0], node.left, node.comparators[0])

    def visit_If(self, node: ast.If) -> ast.AST:
        place, changed = self._place(), self.source.changed | self.source.may_change
        if branches.note(place, self.file, node, changed):
            call = ast.Call(ast.Name(_DECIDE, ast.Load()), [ast.Constant(place), node.test], [])
            node.test = ast.copy_location(call, node.test)
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_COMPILERS.search(ast.unparse(d)) for d in node.decorator_list)
        return node if is_compiled or node.name == "forward" else self.generic_visit(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        if node.orelse:
            return self.generic_visit(node)
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        loop = ast.For(
            ast.Name("__gradclock_item__", ast.Store()),
            ast.Name(_FOREVER, ast.Load()),
            [ast.copy_location(leave, node), *node.body],
            [],
        )
        return self.visit_For(ast.copy_location(loop, node))

    def visit_For(self, node: ast.For) -> ast.AST:
        call = ast.Call(ast.Name(_FOLLOW, ast.Load()), [node.iter], [])
        node.iter = ast.copy_location(call, node.iter)
        return self.generic_visit(node)


def _may_precede_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _compiled(source: bytes, file: str, mode: str = "exec") -> CodeType:
    totals.note(written := ast.parse(source, file), file)
    branches.note_definitions(written)
    branches.note_uses(written)
    noted = limits.Source(written, file)
    kept.note(written, noted.changed)
    scores.note(written)
    tree = _Following(file, noted).visit(ast.parse(source, file))
    first = next(
        (i for i, s in enumerate(tree.body) if not _may_precede_imports(s)), len(tree.body)
    )
    tree.body[first:first] = ast.parse(_IMPORT).body
    return compile(ast.fix_missing_locations(tree), file, mode, dont_inherit=True)


def _code_of(plain: Any, loader: SourceFileLoader, name: str) -> CodeType:
    if rank(loader.path) != USER:
        return plain(loader, name)
    return _compiled(loader.get_data(loader.path), loader.path)


def follow_loops(stack: ExitStack) -> None:
    """Rewrite the script and the user's modules, in memory only, until `stack` closes."""
    stack.enter_context(replaced(runpy, "compile", _compiled))
    stack.enter_context(around(SourceFileLoader, "get_code", _code_of))
