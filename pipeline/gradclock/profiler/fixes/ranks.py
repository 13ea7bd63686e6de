"""Fixes for `DistributedDataParallel`: fewer exchanges, and less work around them."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch.nn.parallel import DistributedDataParallel

from gradclock.profiler.fixes.base import Edits, Fix
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.patches import bindings
from gradclock.profiler.patches.rewrites import Uneditable
from gradclock.profiler.patches.source import LOOPS, Source, keyword, names, stored, within
from gradclock.profiler.upcoming import word_of
from gradclock.results.records import COMMUNICATION
from gradclock.runner.loops.steps import alive
from gradclock.runner.ranks.exchanges import SEARCH

_BY_A_SWITCH = 0.2  # a guess at the part of the exchanges' time that one may save


def _wrappers(seen: Observed) -> list[DistributedDataParallel]:
    built = seen.observer.makers.known
    found = alive(DistributedDataParallel) if seen.evidence.balance else []
    return [model for model in found if id(model) in built]


class _Pass(NamedTuple):
    """The statements from a forward pass to its backward pass, in the loop that repeats them."""

    source: Source
    loop: ast.For | ast.While
    statements: list[ast.stmt]
    update_lines: set[int]  # of that file, at which an optimizer worked

    def updates(self, *nodes: ast.AST) -> list[ast.Call]:
        """The calls in these that step an optimizer. A scheduler's `step` is none."""
        calls = (call for node in nodes for call in within(node, ast.Call))
        return [c for c in calls if word_of(c.func) == "step" and c.lineno in self.update_lines]


def _pass(seen: Observed) -> _Pass:
    places = seen.evidence.balance.blocked if seen.evidence.balance else {}
    forward = [line for name, line in places if name == SEARCH]
    backward = list({site[:2] for site in seen.evidence.trace.backwards})
    if len(backward) != 1:
        raise Uneditable("its backward passes are not all on one line")
    source = bindings.source_of(backward[0][0])
    outer = [
        each
        for node in source.at(backward[0][1], ast.stmt)
        for each in (node, *source.around(node))
    ]
    loop = next((node for node in outer if isinstance(node, LOOPS)), None)
    if not loop:
        raise Uneditable("its backward pass is not written in the loop that repeats it")
    last = next(index for index, statement in enumerate(loop.body) if statement in outer)
    lines = [line for file, line in forward if file == source.file and line > loop.lineno]
    first = max(
        (i for i, s in enumerate(loop.body[: last + 1]) if s.lineno <= min(lines, default=0)),
        default=0,
    )
    sites = (spot.site for spot in seen.evidence.wall if spot.phase == "optimizer")
    update_lines = {site.line for site in sites if site.file == source.file}
    return _Pass(source, loop, loop.body[first : last + 1], update_lines)


def _is_steady(expression: ast.expr, statements: list[ast.stmt]) -> bool:
    """Whether it can be worked out before these, with the same value as after them."""
    calls = {word_of(call.func) for call in within(expression, ast.Call)}
    attributes = (a for each in statements for a in within(each, ast.Attribute))
    changed = {name for each in statements for name in stored(each)}
    changed |= {a.attr for a in attributes if isinstance(a.ctx, ast.Store)}
    used = names(expression) | {a.attr for a in within(expression, ast.Attribute)}
    return calls <= {"len"} and changed.isdisjoint(used)


def _by_a_test(found: _Pass) -> str | None:
    """Where the loop updates only if some test holds, or skips that unless it does."""
    source, loop, statements, _ = found
    rest = loop.body[loop.body.index(statements[0]) :]
    for index, statement in enumerate(rest):
        if isinstance(statement, ast.If) and _is_steady(statement.test, rest[:index]):
            test, later = source.text(statement.test), rest[index + 1 :]
            if found.updates(*statement.body) and not found.updates(*statement.orelse, *later):
                return test
            if isinstance(statement.body[-1], ast.Continue) and found.updates(*later):
                return f"not ({test})"
    return None


def _by_a_count(found: _Pass) -> str | None:
    """Where the update follows the loop."""
    source, loop, *_ = found
    may_skip = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(loop))
    if found.updates(loop) or may_skip:
        return None
    match loop:
        case ast.For(ast.Name(index), ast.Call(ast.Name("range"), [count], [])):
            last = f"{source.atom(count)} - 1"
        case ast.For(ast.Tuple([ast.Name(index), _]), ast.Call(ast.Name("enumerate"), [count], [])):
            last = f"len({source.text(count)}) - 1"
        case _:
            return None
    is_kept = index not in {name for each in loop.body for name in stored(each)}
    return f"{index} == {last}" if is_kept and _is_steady(count, loop.body) else None


def _is_always_wrapped(seen: Observed, model: DistributedDataParallel, found: _Pass) -> bool:
    """Whether the loop cannot be reached with a plain model, as when the script runs alone."""
    with suppress(Uneditable):
        source, call = seen.constructor(model)
        around_both = {found.loop, *found.source.around(found.loop)}
        only = (node for node in source.around(call) if node not in around_both)
        return all(isinstance(node, ast.Assign | ast.Call | ast.Attribute) for node in only)
    return False


def _without_sync(seen: Observed) -> Edits:
    found, models = _pass(seen), _wrappers(seen)
    source, loop, (first, *following), _ = found
    if len(models) != 1 or not seen.later:
        raise Uneditable("it has several models under DDP, or none")
    written = {ast.unparse(node) for node in within(loop, ast.expr)}
    name = min(bindings.names_of(seen.later, models[0]) & written, key=len, default="")
    is_last = _by_a_test(found) or _by_a_count(found)
    if not (name and is_last):
        raise Uneditable(f"the loop at {source.place(loop)} does not show which pass is the last")
    no_sync = f"{name}.no_sync()"
    if not _is_always_wrapped(seen, models[0], found):
        no_sync = f'getattr({name}, "no_sync", $contextlib.nullcontext)()'
    manager = f"$contextlib.nullcontext() if {is_last} else {no_sync}"
    yield from source.inside(first, manager, *following)


def _if_it_updates_elsewhere(seen: Observed) -> str:
    """A condition, as an update with an epoch's last batches would get gradients of one rank."""
    with suppress(Uneditable):
        found = _pass(seen)
        source, inside = found.source, found.updates(found.loop)
        for call in within(source.tree, ast.Call):
            if call not in inside and ast.unparse(call) in map(ast.unparse, inside):
                return f"{source.place(call)} never updates with passes that were left over"
    return ""


class NoSync(Fix):
    """Exchange the gradients only in the last backward pass of an update."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if clue := seen.clue("synced_accumulation"):
            condition = seen.if_more_gradients() or _if_it_updates_elsewhere(seen)
            yield cls(name="no_sync", edits=_without_sync(seen), clue=clue, condition=condition)


def _if_the_graph_varies(seen: Observed) -> str:
    """A condition for counting on the same weights in every pass."""
    forwards = [
        (source, function)
        for source in seen.sources
        for function in within(source.tree, ast.FunctionDef)
        if function.name in ("forward", "training_step") or "loss" in function.name
    ]
    code: list[tuple[Source, ast.AST]] = [*forwards]
    doubt = seen.later.may_freeze() if seen.later else ""
    try:
        source, _, statements, _ = _pass(seen)
        code += [(source, statement) for statement in statements]
    except Uneditable as error:
        doubt = doubt or str(error)
    for source, node in code:
        for branch in (n for n in ast.walk(node) if isinstance(n, ast.If | ast.IfExp)):
            doubt = doubt or f"{source.place(branch)} has a branch"
    return doubt and f"every later step uses the same weights, and {doubt}"


def _without_a_search(seen: Observed, is_static: bool) -> Edits:
    for model in (model for model in _wrappers(seen) if model.find_unused_parameters):
        source, call = seen.constructor(model)
        if not keyword(call, "find_unused_parameters"):
            raise Uneditable(f"{source.place(call)} does not name find_unused_parameters")
        yield from source.set_argument(call, "find_unused_parameters", "False")
        yield from source.set_argument(call, "static_graph", "True") if is_static else ()


class NoSearch(Fix):
    """Spare the search for unused weights: there are none, or they are always the same."""

    rivals = "search"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if seen.evidence.searching_ddp:
            clue = seen.clue("find_unused_parameters")
            yield cls(
                name="no_unused_search" if clue else "static_graph",
                edits=_without_a_search(seen, is_static=not clue),
                clue=clue,
                saves=(clue.share if clue else 0) + _BY_A_SWITCH * seen.share(COMMUNICATION),
                condition=_if_the_graph_varies(seen),
            )


class BucketView(Fix):
    """Let the gradients lie in the buffers that are exchanged, which spares a copy of them."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        name = "gradient_as_bucket_view"
        if models := [model for model in _wrappers(seen) if not model.gradient_as_bucket_view]:
            yield cls(
                name=name,
                edits=(edit for model in models for edit in seen.set_argument(model, name, "True")),
                advice=f"Give DistributedDataParallel {name}=True.",
                saves=_BY_A_SWITCH * seen.share(COMMUNICATION),
            )
