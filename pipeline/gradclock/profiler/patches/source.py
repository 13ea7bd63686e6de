"""A user's file as a tree in which to find a place, and the rewrites that can be made there."""

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import TypeVar

from gradclock.profiler.patches.rewrites import How, Rewrite, Uneditable
from gradclock.profiler.upcoming import FUNCTIONS, is_users, tree
from gradclock.torch_ext.frames import shown

Kind = TypeVar("Kind")
Rewrites = list[Rewrite]
LOOPS = ast.For, ast.While
DEFERRED = ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_IMPORTS = ast.Import, ast.ImportFrom
_DOTTED = re.compile(r"\$([a-z]+)((?:\.\w+)+)")


def within(node: ast.AST, kind: type[Kind]) -> list[Kind]:
    return [each for each in ast.walk(node) if isinstance(each, kind)]


def loads(node: ast.AST, name: str) -> list[ast.Name]:
    return [n for n in within(node, ast.Name) if n.id == name and isinstance(n.ctx, ast.Load)]


def stored(node: ast.AST) -> list[str]:
    """The name of each variable that it binds, as often as it does."""
    return [n.id for n in within(node, ast.Name) if not isinstance(n.ctx, ast.Load)]


def names(node: ast.AST) -> set[str]:
    return {each.id for each in within(node, ast.Name)}


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((each.value for each in call.keywords if each.arg == name), None)


def argument(call: ast.Call, place: int, name: str) -> ast.expr | None:
    return call.args[place] if len(call.args) > place else keyword(call, name)


class Source:
    """In a rewrite's text, `$torch.nn.Linear` becomes what this file calls that, or imports it."""

    def __init__(self, file: str) -> None:
        self.file, self.lines = file, linecache.getlines(file)
        if not (is_users(file) and os.path.isfile(file) and self.lines):
            raise Uneditable("it is not in a file of yours")
        self.tree = tree(file)
        self.parents = {c: node for node in ast.walk(self.tree) for c in ast.iter_child_nodes(node)}

    def place(self, node: ast.stmt | ast.expr) -> str:
        return f"{shown(self.file)}:{node.lineno}"

    def text(self, node: ast.expr | ast.stmt) -> str:
        """As it was written, if that is on one line."""
        if node.lineno != node.end_lineno:
            return ast.unparse(node)
        return self.lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()

    def atom(self, node: ast.expr) -> str:
        """Its text, fit to stand before a dot or beside an operator."""
        is_atom = isinstance(
            node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant
        )
        return self.text(node) if is_atom else f"({self.text(node)})"

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Innermost first, up to its function or the module."""
        while node in self.parents:
            yield (node := self.parents[node])
            if isinstance(node, FUNCTIONS):
                return

    def scope(self, node: ast.AST) -> ast.AST:
        return [node, *self.around(node)][-1]

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.around(node)) if isinstance(each, ast.stmt))

    def siblings(self, statement: ast.stmt) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """Those before it in its block, and those after."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        block = next(each for each in fields if isinstance(each, list) and statement in each)
        return block[: block.index(statement)], block[block.index(statement) + 1 :]

    def is_sure_to_run(self, node: ast.AST) -> bool:
        """Whether it is computed exactly once each time that its statement runs."""
        outer = [*self.around(node)]
        unsure = (*DEFERRED, ast.IfExp, ast.BoolOp, ast.While)
        return not any(
            isinstance(n, unsure) for n in outer[: outer.index(self.statement(node)) + 1]
        )

    def at(self, line: int, kind: type[Kind]) -> list[Kind]:
        """The nodes of a kind in the statement that has this line, outermost first."""
        found = (n for n in within(self.tree, ast.stmt) if n.lineno <= line <= (n.end_lineno or 0))
        inner = max(found, key=lambda each: (each.lineno, each.col_offset), default=None)
        return [n for n in within(inner, kind) if self.statement(n) is inner] if inner else []  # type: ignore[arg-type]

    def free_name(self, wanted: str) -> str:
        taken = set(re.findall(r"\w+", "".join(self.lines)))
        return next(n for n in (wanted, *(f"{wanted}_{i}" for i in range(2, 99))) if n not in taken)

    @cached_property
    def _imported(self) -> dict[str, str]:
        """This file's name for each dotted one."""
        found = {}
        for node in self.tree.body:
            for alias in node.names if isinstance(node, _IMPORTS) else ():
                if isinstance(node, ast.ImportFrom):
                    found[f"{node.module}.{alias.name}"] = alias.asname or alias.name
                elif alias.asname:
                    found[alias.name] = alias.asname
                else:
                    top = alias.name.partition(".")[0]
                    found[top] = top
        return found

    @property
    def last_import(self) -> ast.stmt:
        """Of the first run of them that has torch, or else of the first run."""
        imports = [node for node in self.tree.body if isinstance(node, _IMPORTS)]
        if not imports:
            raise Uneditable(f"{shown(self.file)} has no import at its top level to follow")
        last = next((node for node in imports if "torch" in ast.unparse(node)), imports[0])
        for node in self.siblings(last)[1]:
            if node not in imports:
                break
            last = node
        return last

    def _column(self, line: int, offset: int) -> int:
        return len(self.lines[line - 1].encode()[:offset].decode())

    def _span(self, node: ast.stmt | ast.expr) -> tuple[int, ...]:
        start = node.lineno, self._column(node.lineno, node.col_offset)
        last = node.end_lineno or 0
        end = last, self._column(last, node.end_col_offset or 0)
        if isinstance(node, ast.expr):
            return *start, *end
        before, after = self.lines[start[0] - 1][: start[1]], self.lines[last - 1][end[1] :]
        if before.strip() or after.strip()[:1] not in ("", "#"):
            raise Uneditable(f"{self.place(node)} shares its line with another statement")
        return start

    def _importing(self, module: str) -> Rewrites:
        """The standard library comes before the other imports."""
        last, code = self.last_import, f"import {module}"
        imports = (node for node in self.tree.body if isinstance(node, _IMPORTS))
        first = next((n for n in imports if getattr(n, "module", "") != "__future__"), None)
        if first and module in sys.stdlib_module_names:
            return self.before(first, code)
        return self.after(last, code)

    def _rewrite(self, node: ast.stmt | ast.expr, how: How, text: str, name: str = "") -> Rewrites:
        imports: Rewrites = []

        def own_name(found: re.Match[str]) -> str:
            parts = (found[1] + found[2]).split(".")
            for count in range(len(parts), 0, -1):
                if known := self._imported.get(".".join(parts[:count])):
                    return ".".join([known, *parts[count:]])
            imports.extend(self._importing(parts[0]))
            return ".".join(parts)

        text = _DOTTED.sub(own_name, text)
        return [
            *sorted(imports, key=lambda each: each.text),
            Rewrite(self.file, self._span(node), how, text, name),
        ]

    def before(self, statement: ast.stmt, code: str) -> Rewrites:
        return self._rewrite(statement, How.BEFORE, code)

    def after(self, statement: ast.stmt, code: str) -> Rewrites:
        return self._rewrite(statement, How.AFTER, code)

    def instead(self, statement: ast.stmt, code: str = "") -> Rewrites:
        return self._rewrite(statement, How.INSTEAD, code)

    def inside(self, statement: ast.stmt, manager: str, *following: ast.stmt) -> Rewrites:
        joined = (rewrite for each in following for rewrite in self._rewrite(each, How.JOIN, ""))
        return [*self._rewrite(statement, How.WITHIN, manager), *joined]

    def decorate(self, function: ast.stmt, decorator: str) -> Rewrites:
        return self._rewrite(function, How.DECORATE, decorator)

    def wrap(self, expression: ast.expr, code: str) -> Rewrites:
        """`IT` in the code stands for the expression, which is otherwise replaced."""
        return self._rewrite(expression, How.WRAP, code)

    def set_argument(self, call: ast.Call, name: str, value: str) -> Rewrites:
        """One that the code works out is the user's to set, as by a flag."""
        if not isinstance(given := keyword(call, name), ast.Constant | None):
            raise Uneditable(f"{self.place(call)} takes {name} from `{self.text(given)}`")
        return self._rewrite(call, How.ARGUMENT, value, name)
