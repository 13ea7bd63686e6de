"""Rewrites that do once what the code does again and again."""

import ast
import builtins
import re
from collections.abc import Iterator
from itertools import pairwise

from gradclock.profiler.evidence import EARLIER, Again, Clue, Op
from gradclock.profiler.fixes.base import Edits, Fix, Pattern
from gradclock.profiler.fixes.observed import Observed, Ran, outermost, seconds
from gradclock.profiler.patches.bindings import source_of
from gradclock.profiler.patches.source import LOOPS, Source, loads, names, stored, within
from gradclock.profiler.upcoming import mentions, word_of

_RANDOM = re.compile("rand|bernoulli|normal|uniform|multinomial|dropout|exponential")
_STATEFUL = {"next", "print", "step", "backward", "zero_grad", "append", "pop", "sample", "read"}
_CHECKPOINTS_OWN = "use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug"
_TIDYING = "gc.collect", "empty_cache"


def _again(ops: list[Op], when: Again) -> list[Op]:
    return [op for op in ops if op.repeats and op.repeats.when is when]


def _is_constant(each: Ran) -> bool:
    work = [op for op in each.ops if not op.is_view]
    return bool(work) and work == _again(work, Again.ALWAYS) and all(op.node is None for op in work)


def _is_written_to(source: Source, scope: ast.AST, name: str) -> bool:
    for use in loads(scope, name):
        parent = source.parents[use]
        is_stored = not isinstance(getattr(parent, "ctx", ast.Load()), ast.Load)
        if is_stored or word_of(parent).endswith("_") or word_of(parent) in _STATEFUL:
            return True
    return False


def _hoisted(seen: Observed) -> Edits:
    """Out of the one loop that holds it, in the order in which they stand."""
    moved = set[tuple[ast.AST, str]]()
    constants = (each for each in seen.ran if isinstance(each.statement, ast.Assign))
    for source, statement, _ in sorted(
        filter(_is_constant, constants), key=lambda c: c.statement.lineno
    ):
        assert isinstance(statement, ast.Assign)
        loop, target = source.parents[statement], statement.targets[0]
        if not (isinstance(loop, LOOPS) and isinstance(target, ast.Name)):
            continue
        changing = {name for name in stored(loop) if (loop, name) not in moved}
        given = names(statement.value) - {*stored(statement.value)}
        is_changed = any(_is_written_to(source, loop, name) for name in (target.id, *given))
        is_read_before = any(use.lineno < statement.lineno for use in loads(loop, target.id))
        if stored(loop).count(target.id) == 1 and not (
            given & changing or is_changed or is_read_before
        ):
            moved.add((loop, target.id))
            yield from source.before(loop, source.text(statement)) + source.instead(statement)


def _is_pure(source: Source, function: ast.FunctionDef) -> bool:
    """Whether it names nothing but its own variables, imports, built-ins and CONSTANTS."""
    own = {*stored(function), *(each.arg for each in within(function, ast.arg))}
    own |= {(each.asname or each.name).partition(".")[0] for each in within(source.tree, ast.alias)}
    return all(name.isupper() or hasattr(builtins, name) for name in names(function) - own)


def _has_its_result_changed(seen: Observed, function: ast.FunctionDef) -> bool:
    """Whether some caller writes to it, even in a branch that has not run."""
    for source, call in seen.calls(function.name):
        scope, statement = source.scope(call), source.statement(call)
        added_to = {word_of(each.target) for each in within(scope, ast.AugAssign)}
        if any(word_of(each).endswith("_") for each in source.around(call)) or any(
            name in added_to or _is_written_to(source, scope, name)
            for name in stored(statement)
            if not isinstance(source.parents[call], ast.BinOp)
        ):
            return True
    return False


def _cached(seen: Observed) -> Edits:
    """A function that makes its result from numbers alone."""
    for source, function, ops in outermost(
        filter(_is_constant, (r for r in seen.ran if isinstance(r.statement, ast.FunctionDef)))
    ):
        assert isinstance(function, ast.FunctionDef)
        takes_tensors = any(x.source == EARLIER and x.size > 1 for op in ops for x in op.inputs)
        is_plain = source.parents[function] is source.tree and not function.decorator_list
        is_pure = _is_pure(source, function) and not _has_its_result_changed(seen, function)
        if is_plain and not takes_tensors and is_pure:
            yield from source.decorate(function, "$functools.lru_cache")


class Once(Pattern):
    """Move a constant out of its loop, or keep the result of the function that makes it."""

    counts_on_modules = True

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        def write(clue: Clue) -> Edits:
            yield from list(_cached(seen)) or _hoisted(seen)

        for fix in cls.each(seen, "compute_once", ["constant_work"], write):
            if (doubt := seen.evidence.later_write) or seen.evidence.may_vary:
                condition = "no later step changes what it is made from"
                fix.condition = f"{condition}, and {doubt}" if doubt else condition
            yield fix
            return


def _given_to(call: ast.Call) -> set[str]:
    """The variables that its positional arguments name."""
    return {name for each in call.args for name in names(each)} - {"self"}


def _earlier_twin(source: Source, call: ast.Call) -> ast.Call | None:
    """The same call in its block, with nothing between that may change what it gives."""
    statement = source.statement(call)
    for earlier in (statement, *source.siblings(statement)[0][::-1]):
        calls = [each for each in within(earlier, ast.Call) if each not in source.around(call)]
        is_changed = earlier is not statement and (
            names(call) & {*stored(earlier)}
            or any(_is_written_to(source, earlier, name) for name in _given_to(call))
        )
        if is_changed or any(
            word_of(c.func) in ("step", "backward", "train", "eval") for c in calls
        ):
            return None
        for twin in calls:
            is_before = (twin.lineno, twin.col_offset) < (call.lineno, call.col_offset)
            is_own = source.statement(twin) is earlier and source.is_sure_to_run(twin)
            if is_before and is_own and ast.dump(twin) == ast.dump(call):
                return twin
    return None


def _loop_around(source: Source, call: ast.Call) -> ast.stmt | None:
    """The one that holds its statement, if no round changes what the call is given."""
    loop = source.parents[source.statement(call)]
    if not (isinstance(loop, LOOPS) and call.args) or names(call) & {*stored(loop)}:
        return None
    given = _given_to(call)
    return loop if given and not any(_is_written_to(source, loop, n) for n in given) else None


def _is_repeated(each: Ran) -> bool:
    """Whether it is a simple statement that draws nothing, and whose step has done its work."""
    forward = [op for op in each.ops if not op.backward]
    draws = any(_RANDOM.search(op.name) for op in each.ops)
    repeats = 3 * seconds(_again(forward, Again.STEP)) > seconds(forward)
    return repeats and not (draws or hasattr(each.statement, "body"))


def _merged(seen: Observed) -> Edits:
    done = set[ast.AST]()
    for source, statement, _ in filter(_is_repeated, seen.ran):
        for call in within(statement, ast.Call):
            is_stateful = any(word_of(c.func) in _STATEFUL for c in within(call, ast.Call))
            if call in done or is_stateful or not source.is_sure_to_run(call):
                continue
            if (twin := _earlier_twin(source, call)) and twin not in done:
                done |= {*ast.walk(call), *ast.walk(twin)}
                yield from _shared(source, twin, call)
            elif (loop := _loop_around(source, call)) and not _holds_a_step(loop):
                done |= {*ast.walk(call)}
                yield from _named_before(source, loop, call)


def _holds_a_step(loop: ast.stmt) -> bool:
    return any(word_of(call.func) in ("step", "backward") for call in within(loop, ast.Call))


def _named_before(source: Source, statement: ast.stmt, *calls: ast.Call) -> Edits:
    name = source.free_name(f"{word_of(calls[0].func) or 'first'}_result")
    yield from source.before(statement, f"{name} = {source.text(calls[0])}")
    yield from (edit for call in calls for edit in source.wrap(call, name))


def _shared(source: Source, first: ast.Call, second: ast.Call) -> Edits:
    statement, scope = source.statement(first), source.scope(first)
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value) if value is first:
            if stored(scope).count(name) == 1 and not _is_written_to(source, scope, name):
                yield from source.wrap(second, name)
                return
    yield from _named_before(source, statement, first, second)


def _if_it_draws_later(seen: Observed) -> str:
    """A condition, if what is repeated could draw noise, as dropout does once its rate is not 0."""
    if not seen.later:
        return ""
    for source, statement, _ in filter(_is_repeated, seen.ran):
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        callees = {f for n in lines for f in seen.evidence.plain.callees.get((source.file, n), ())}
        called = (seen.later.definitions.get(name, ()) for name in callees)
        code = [statement, *(function for alike in called for function, _ in alike)]
        named = (mention for each in code for mention in mentions(each, source.file))
        words = {each.word for each in named if isinstance(each.node.ctx, ast.Load)}
        if any(map(_RANDOM.search, words)) and (doubt := seen.later.may_reset(words)):
            return f"the call never comes to draw random numbers, and {doubt}"
    return ""


class Reuse(Pattern):
    """Use a call's first result where the same call comes again, as in each round of a loop."""

    counts_on_modules = True

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        for fix in cls.each(seen, "reuse", ["repeated"], lambda clue: _merged(seen)):
            fix.condition = fix.condition or _if_it_draws_later(seen)
            yield fix


def _loss_of(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Expr(
            value=ast.Call(func=ast.Attribute(value=loss, attr="backward"), args=[]) as call
        ):
            return loss if all(each.arg == "retain_graph" for each in call.keywords) else None
    return None


def _one_backward(seen: Observed) -> Edits:
    """For passes in one block that have only assignments between them."""
    for site in dict.fromkeys(site[:2] for site in seen.evidence.plain.backwards[-1:]):
        source = source_of(site[0])
        for last in filter(_loss_of, source.at(site[1], ast.stmt)):
            run = [last]
            for earlier in source.siblings(last)[0][::-1]:
                if _loss_of(earlier):
                    run.insert(0, earlier)
                elif not isinstance(earlier, ast.Assign):
                    break
            losses = [loss for loss in map(_loss_of, run) if loss]
            between = [s for s in source.siblings(last)[0] if s.lineno > run[0].lineno]
            is_stale = any(
                names(loss) & {*stored(s)}
                for loss in losses
                for s in between
                if s.lineno > loss.lineno
            )
            if (
                len(run) > 1
                and not is_stale
                and not any("grad" in map(word_of, ast.walk(s)) for s in between)
            ):
                yield from (
                    edit for earlier, _ in pairwise(run) for edit in source.instead(earlier)
                )
                yield from source.instead(
                    last, f"({' + '.join(map(source.atom, losses))}).backward()"
                )


class OneBackward(Pattern):
    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        return cls.each(seen, "one_backward", ["repeated_backward"], lambda _: _one_backward(seen))


def _without_checkpoints(seen: Observed) -> Edits:
    yield from seen.turned_off("gradient_checkpointing", "use_gradient_checkpointing")
    for source, call in seen.calls("gradient_checkpointing_enable"):
        if isinstance(statement := source.parents[call], ast.Expr):
            yield from source.instead(statement)
    for source, call in seen.calls("checkpoint", "checkpoint_sequential"):
        named = [ast.unparse(each) for each in call.keywords if each.arg not in _CHECKPOINTS_OWN]
        match word_of(call.func), call.args:
            case "checkpoint", [function, *given] if given:
                inputs = ", ".join([*map(source.text, given), *named])
                yield from source.wrap(call, f"{source.atom(function)}({inputs})")
            case "checkpoint_sequential", [layers, _, given]:
                yield from source.wrap(call, f"{source.atom(layers)}({source.text(given)})")


class NoCheckpoints(Pattern):
    """Keep the activations, where there is room for them."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        return cls.each(
            seen, "no_checkpointing", ["checkpointing"], lambda _: _without_checkpoints(seen)
        )


def _untidied(clue: Clue) -> Edits:
    source = source_of(clue.site.file)
    for statement in source.at(clue.site.line, ast.Expr):
        if isinstance(call := statement.value, ast.Call) and ast.unparse(call.func).endswith(
            _TIDYING
        ):
            yield from source.instead(statement)


class NoTidying(Pattern):
    """Leave it to Python to collect garbage, and to torch to reuse its memory."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        return cls.each(seen, "no_tidying", {clue.cause for clue in seen.clues}, _untidied)
