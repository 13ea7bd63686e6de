"""The user's code that a paused loop has yet to run, and the names in it."""

import ast
import linecache
import sys
from collections import defaultdict
from collections.abc import Collection, Container, Iterator
from functools import cache, cached_property
from types import FrameType, ModuleType
from typing import NamedTuple

from gradclock.runner.cases import CODE_SUFFIXES
from gradclock.torch_ext.frames import USER, Line, rank, rank_of, shown

Statement = tuple[ast.stmt, str]  # with its file
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_LOOPS = ast.For, ast.While
_SIZES = {"shape", "size", "dtype", "device"}


class Mention(NamedTuple):
    """A name or an attribute in the user's code."""

    word: str
    node: ast.Name | ast.Attribute
    parent: ast.AST
    file: str

    @property
    def line(self) -> Line:
        return self.file, self.node.lineno

    @property
    def is_called(self) -> bool:
        return isinstance(self.parent, ast.Call) and self.parent.func is self.node

    @property
    def asks_for_size(self) -> bool:
        if isinstance(self.parent, ast.Call):
            return word_of(self.parent.func) == "len"
        if isinstance(self.parent, ast.Attribute):
            return self.parent.attr in _SIZES and isinstance(self.parent.ctx, ast.Load)
        return False

    @property
    def reads_items(self) -> bool:
        return isinstance(self.parent, ast.Subscript) and isinstance(self.parent.ctx, ast.Load)

    @property
    def is_changed(self) -> bool:
        """In place: by an item, an attribute, a method such as `add_`, or as in `x *= 2`."""
        match self.parent:
            case ast.Subscript(value=holder, ctx=context):
                return holder is self.node and not isinstance(context, ast.Load)
            case ast.Attribute(attr=name, ctx=context):
                return not isinstance(context, ast.Load) or name[-1] == "_" != name[0]
            case ast.AugAssign(target=target):
                return target is self.node
        return False

    def may_not_have_run(self, ran: Container[Line]) -> bool:
        """A line that begins with `if` may have run only in part."""
        return self.line not in ran or linecache.getline(*self.line).lstrip().startswith("if ")

    def __str__(self) -> str:
        return f"`{self.word}` at {shown(self.file)}:{self.node.lineno} suggests otherwise"


def word_of(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def is_users(file: str) -> bool:
    return file.endswith(CODE_SUFFIXES) and rank(file) == USER


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this one out."""
    while frame:
        if rank_of(frame) == USER and is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


@cache
def tree(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


@cache
def mentions(code: ast.AST, file: str) -> list[Mention]:
    return [
        Mention(word_of(node), node, parent, file)
        for parent in ast.walk(code)
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, ast.Name | ast.Attribute)
    ]


def _left_to_run(file: str, line: int) -> list[ast.stmt]:
    """Of the function that is at `line`: the loops around that line, and all that follows."""
    left: list[ast.stmt] = []
    block: ast.AST | None = tree(file)
    while block:
        parts = [part for part in ast.iter_child_nodes(block) if isinstance(part, ast.stmt)]
        left += [part for part in parts if part.lineno > line]
        block = next((p for p in parts if p.lineno <= line <= (p.end_lineno or 0)), None)
        if isinstance(block, FUNCTIONS):
            left = []
        elif isinstance(block, _LOOPS):
            left.append(block)
    return left


def loops_around(file: str, line: int) -> list[ast.stmt]:
    """In the function that is at that line, outermost first."""
    left = _left_to_run(file, line)
    return [part for part in left if isinstance(part, _LOOPS) and part.lineno <= line]


@cache
def _definitions(file: str) -> list[tuple[str, ast.stmt]]:
    """What may run when each name is used. For a class, that is its special methods."""
    found: list[tuple[str, ast.stmt]] = []
    for node in ast.walk(tree(file)):
        if isinstance(node, FUNCTIONS):
            found.append((node.name, node))
        elif isinstance(node, ast.ClassDef):
            methods = [part for part in node.body if isinstance(part, FUNCTIONS)]
            found += [(node.name, m) for m in methods if m.name.startswith("__")]
            found += [("", m) for m in methods if m.name == "__call__"]
    return found


class Upcoming:
    """Of a loop that is paused at `frame`. It keeps none of the loop's values."""

    def __init__(self, frame: FrameType | None) -> None:
        self.lines = [(each.f_code.co_filename, each.f_lineno) for each in users_frames(frame)]

    @cached_property
    def statements(self) -> list[Statement]:
        return [(part, file) for file, line in self.lines for part in _left_to_run(file, line)]

    @cached_property
    def loops(self) -> list[Statement]:
        """Those around the step."""
        return [(loop, file) for file, line in self.lines for loop in loops_around(file, line)]

    @property
    def has_own_loop(self) -> bool:
        return bool(self.loops)

    @cached_property
    def definitions(self) -> dict[str, list[Statement]]:
        """By name, in all of the user's modules."""
        modules = [m for m in list(sys.modules.values()) if isinstance(m, ModuleType)]
        files = {vars(module).get("__file__") or "" for module in modules}
        found = defaultdict[str, list[Statement]](list)
        for file in {*filter(is_users, files), *dict(self.lines)}:
            for name, function in _definitions(file):
                found[name].append((function, file))
        return found

    def with_callees(self, statements: list[Statement], are_sure: bool = False) -> list[Statement]:
        """And any function that they may reach, or only those that they `are_sure` to call."""
        definitions = dict(self.definitions)
        found, waiting = [], statements + definitions.pop("", []) * (not are_sure)
        while waiting:
            found.append(waiting.pop())
            for mention in mentions(*found[-1]):
                if mention.is_called or not are_sure:
                    waiting += definitions.pop(mention.word, [])
        return found

    def mentions_in(self, statements: list[Statement]) -> list[Mention]:
        return [mention for each in self.with_callees(statements) for mention in mentions(*each)]

    def next_training(self) -> Line | None:
        """A statement after the loops that may take gradients too."""
        inside = {id(node) for loop, _ in self.loops for node in ast.walk(loop)}
        for part, file in self.statements:
            if id(part) not in inside and not isinstance(part, (*FUNCTIONS, ast.ClassDef)):
                reached = self.with_callees([(part, file)], are_sure=True)
                named = (mention for each in reached for mention in mentions(*each))
                if any(each.word == "backward" and each.is_called for each in named):
                    return file, part.lineno
        return None

    def not_yet_run(self, words: Collection[str], ran: Container[Line]) -> Iterator[Mention]:
        """In the loops."""
        found = (each for each in self.mentions_in(self.loops) if each.word in words)
        return (each for each in found if each.may_not_have_run(ran))
