"""What the user's code does with the variables that hold memory, as read from its source."""

import ast
from collections.abc import Iterator, Sequence
from types import FrameType

from gradclock.profiler.memory.census import Path
from gradclock.profiler.memory.growth import Fate, Growth
from gradclock.profiler.upcoming import (
    FUNCTIONS,
    Statement,
    Upcoming,
    mentions,
    tree,
    users_frames,
    word_of,
)
from gradclock.torch_ext.frames import Line

_SETTING_UP = "__init__", "__post_init__", "setup"
_BY_TEXT = {"locals", "globals", "vars", "exec"}  # which reach a variable without naming it
_HEAP_TRIMMING = {"heappop", "heappushpop", "heapreplace"}
_SETTINGS = "args", "opt", "options", "config", "cfg"
_TRIMMING = {"pop", "popleft", "popitem", "clear", "remove", "discard", "cache_clear"}
_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put"}


def _repeated(code: Upcoming) -> list[Statement]:
    """The loops around the step, and every function but those that only set things up."""

    def is_running(function: ast.stmt, file: str) -> bool:
        lines = range(function.lineno, (function.end_lineno or 0) + 1)
        return any(running == file and line in lines for running, line in code.lines)

    called = {part for part, _ in code.with_callees(code.loops)}
    functions = (each for alike in code.definitions.values() for each in alike)
    return code.loops + [
        (function, file)
        for function, file in functions
        if getattr(function, "name", "") not in _SETTING_UP
        and (function in called or not is_running(function, file))
    ]


def unnamed(code: Upcoming, frame: FrameType | None) -> set[str]:
    """The variables of the user's frames, from this one out, that no later code names."""
    later, files = code.mentions_in(code.statements + _repeated(code)), dict(code.lines)
    if not code.has_own_loop or any(m.word in _BY_TEXT and m.file in files for m in later):
        return set()
    for file in files:
        for node in ast.walk(tree(file)):
            if isinstance(node, ast.Lambda | ast.GeneratorExp):  # it runs later than it is written
                later += mentions(node, file)
    names = {name for each in users_frames(frame) for name in (*each.f_globals, *each.f_locals)}
    return names - {mention.word for mention in later}


def line_that_fills(code: Upcoming, name: str) -> Line | None:
    """The last one before the step that assigns to this variable, or adds to it."""
    lines = [
        mention.line
        for file, line in code.lines
        for mention in mentions(tree(file), file)
        if mention.word == name and mention.node.lineno <= line
        if isinstance(mention.node.ctx, ast.Store) or word_of(mention.parent) in _ADDING
    ]
    return max(lines, default=None)


def line_that_adds(stack: Sequence[Line]) -> Line | None:
    """In the innermost loop around these lines, the only one that adds to a container."""
    for file, line in stack:
        loops = [node for node in ast.walk(tree(file)) if isinstance(node, ast.For | ast.While)]
        for loop in (each for each in loops[::-1] if each.lineno <= line <= (each.end_lineno or 0)):
            calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
            if lines := {call.lineno for call in calls if word_of(call.func) in _ADDING}:
                return (file, lines.pop()) if len(lines) == 1 else None
    return None


def _names(node: ast.AST, name: str) -> bool:
    return name in map(word_of, ast.walk(node))


def _uses(node: ast.AST, name: str, is_variable: bool) -> Iterator[str]:
    """`adds`, `trims`, or both for what may be either. Or it `takes` an iterator's next item."""
    match node:
        case ast.Call(func=callee, args=[heap, *_]) if word_of(callee) in _HEAP_TRIMMING:
            yield from ["trims"] * _names(heap, name)
        case ast.Call(func=ast.Attribute(value=holder, attr=method)) if _names(holder, name):
            yield from ["adds"] * (method in _ADDING) + ["trims"] * (method in _TRIMMING)
        case ast.AugAssign(target=target, op=operator) if _names(target, name):
            yield "adds" if isinstance(operator, ast.Add | ast.BitOr) else "trims"
        case ast.Assign(targets=targets, value=value) if any(_names(t, name) for t in targets):
            if not is_variable and all(isinstance(target, ast.Name) for target in targets):
                return  # that binds a variable of the same name, as for a new closure
            is_sliced = any(isinstance(each, ast.Slice) for each in ast.walk(value))
            is_extended = _names(value, name) and not is_sliced
            yield from ["adds"] if is_extended else ["trims"]
            yield from ["adds"] * any(isinstance(target, ast.Subscript) for target in targets)
        case ast.Call(func=ast.Name(id="next"), args=[iterator, *_]) if _names(iterator, name):
            yield "takes"
        case ast.Delete() | ast.Compare() if _names(node, name):
            yield "trims"


def _may_fail_for_good(test: ast.expr) -> bool:
    """As `step < 500`, `epoch == 0` and a flag may, unlike `step % 10 == 0` or a test of a name."""
    match test:
        case ast.BoolOp(values=parts):
            return any(map(_may_fail_for_good, parts))
        case ast.UnaryOp(operand=operand):
            return _may_fail_for_good(operand)
        case ast.Compare(comparators=[ast.Constant(value=str() | None)]):
            return False
        case ast.Attribute(value=ast.Name(id=owner)) if owner in _SETTINGS:
            return False
    return not any(isinstance(each, ast.Mod) for each in ast.walk(test))


def _adds_only_while(node: ast.AST, name: str, is_variable: bool) -> bool:
    if not (isinstance(node, ast.If) and _may_fail_for_good(node.test)):
        return False
    return any("adds" in _uses(each, name, is_variable) for each in ast.walk(node))


def _naming(code: Upcoming, name: str, is_variable: bool) -> list[Statement]:
    """Where an attribute is named as one, a variable of that name is its alias only there."""
    kinds: dict[Statement, set[type]] = {
        each: {type(mention.node) for mention in mentions(*each) if mention.word == name}
        for each in _repeated(code)
    }
    as_attribute = [each for each in kinds if ast.Attribute in kinds[each]]
    if as_attribute and not is_variable:
        return as_attribute
    return [each for each in kinds if kinds[each]]


def _aliases(code: Upcoming, statement: Statement, name: str) -> Iterator[tuple[ast.stmt, str]]:
    """The variables and parameters that this statement binds to it, each with its scope."""
    for mention in (each for each in mentions(*statement) if each.word == name):
        match mention.parent:
            case ast.Assign(targets=[ast.Name(id=alias)], value=value) if value is mention.node:
                yield statement[0], alias
            case ast.Call(func=callee, args=given) if mention.node in given:
                place = given.index(mention.node)
                for function, _ in code.definitions.get(word_of(callee), ()):
                    assert isinstance(function, FUNCTIONS)
                    names = [each.arg for each in function.args.args if each.arg != "self"]
                    yield from ((function, alias) for alias in names[place : place + 1])


def _takes_out(scope: ast.stmt, alias: str) -> bool:
    changes = (node for node in ast.walk(scope) if isinstance(node, ast.Call | ast.Delete))
    return any("trims" in _uses(node, alias, is_variable=True) for node in changes)


def _lines_of_uses(path: Path, code: Upcoming) -> dict[str, Line]:
    *owners, name = [label.rpartition(".")[2] for label in path if label[:1] != "["]
    lines: dict[str, Line] = {}
    reached = {*code.with_callees(code.loops, are_sure=True)}
    for statement, file in _naming(code, name, is_variable=not owners):
        is_elsewhere = file not in dict(code.lines) and (statement, file) not in reached
        if is_elsewhere and not owners and name == path[0]:  # another variable of that name
            continue
        if any(_takes_out(*alias) for alias in _aliases(code, (statement, file), name)):
            lines["trims"] = file, statement.lineno
        for node in ast.walk(statement):
            for use in _uses(node, name, is_variable=not owners):
                lines.setdefault(use, (file, getattr(node, "lineno", 0)))
            if _adds_only_while(node, name, is_variable=not owners):
                lines["may stop"] = file, statement.lineno
    return lines


def is_only_added_to(path: Path, code: Upcoming) -> bool:
    return _lines_of_uses(path, code).keys() == {"adds"}


def _is_a_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and word_of(node.func) in ("item", "float", "int")


def added_to_in_branches(code: Upcoming) -> dict[str, Line]:
    """The names of the containers that only grow, and that some steps give more than a number."""
    tests = [
        (node, file)
        for loop, file in code.with_callees(code.loops, are_sure=True)
        for node in ast.walk(loop)
        if isinstance(node, ast.If)
    ]
    found = {}
    for statement, file in code.with_callees([*tests], are_sure=True):
        for node in ast.walk(statement):
            match node:
                case ast.Call(func=ast.Attribute(value=holder, attr=method), args=[*_, item]):
                    if method not in _ADDING:
                        continue
                case ast.Assign(targets=[ast.Subscript(value=holder)], value=item):
                    pass
                case _:
                    continue
            while isinstance(holder, ast.Subscript):
                holder = holder.value
            if (name := word_of(holder)) and not _is_a_number(item):
                path = (name,) if isinstance(holder, ast.Name) else ("owner", f".{name}")
                if "trims" not in _lines_of_uses(path, code) or isinstance(node, ast.Assign):
                    found[name] = file, node.lineno
    return found


def as_the_code_has_it(growth: Growth, code: Upcoming) -> Growth:
    """With the line that adds to it. It is endless if that is all that the code does to it."""
    lines = _lines_of_uses(growth.path, code)
    growth = growth._replace(is_iterator=lines.keys() == {"takes"})
    is_endless = growth.fate == Fate.UNKNOWN and lines.keys() == {"adds"}
    return growth._replace(line=lines.get("adds"), fate=Fate.ENDLESS if is_endless else growth.fate)
