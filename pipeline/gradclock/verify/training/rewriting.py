"""Compiling the user's code so that each `for` loop takes its items through `loops.follow`."""

import ast
import re
import runpy
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any
from unittest import mock

from gradclock.workloads.frames import USER, rank
from gradclock.workloads.patching import around

_NAME = "__gradclock_follow__"
_IMPORT = f"from gradclock.verify.training.loops import follow as {_NAME}"
_COMPILERS = re.compile("jit|vectorize|compile|script")  # as decorators. They cannot call us.


class _Following(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_COMPILERS.search(ast.unparse(d)) for d in node.decorator_list)
        return node if is_compiled or node.name == "forward" else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        call = ast.Call(ast.Name(_NAME, ast.Load()), [node.iter], [])
        node.iter = ast.copy_location(call, node.iter)
        return self.generic_visit(node)


def _may_precede_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _compiled(source: bytes, file: str, mode: str = "exec") -> CodeType:
    tree = _Following().visit(ast.parse(source, file))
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
    stack.enter_context(mock.patch.object(runpy, "compile", _compiled, create=True))
    stack.enter_context(around(SourceFileLoader, "get_code", _code_of))
