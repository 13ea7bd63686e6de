"""Rewrites of loops that take a tensor apart or put one together, and of one-hot products."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import nn

from gradclock.profiler.evidence import Clue
from gradclock.profiler.fixes.base import Edits, Fix, Pattern
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.patches.bindings import source_of
from gradclock.profiler.patches.source import LOOPS, Source, argument, loads, stored, within
from gradclock.profiler.upcoming import word_of

_CASTS = {"float", "double", "to", "type", "type_as"}


def _loop_of(source: Source, node: ast.AST) -> ast.For | ast.While | None:
    return next((each for each in source.around(node) if isinstance(each, LOOPS)), None)


def _axis(node: ast.Subscript) -> tuple[int, ast.Name] | None:
    """The dimension and the variable of an index like `[:, t]`."""
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    match [(dim, part) for dim, part in enumerate(parts) if ast.unparse(part) != ":"]:
        case [(dim, ast.Name() as index)]:
            return dim, index
    return None


def _counts(loop: ast.For | ast.comprehension, index: ast.Name) -> bool:
    calls = (word_of(call.func) for call in within(loop.iter, ast.Call))
    return index.id in stored(loop.target)[:1] and bool({"range", "enumerate"} & {*calls})


def _counter(source: Source, node: ast.Subscript) -> tuple[int, ast.Name, ast.For] | None:
    """The dimension and the variable of an index, and the loop in which that counts."""
    loops = (each for each in source.around(node) if isinstance(each, ast.For))
    axis = _axis(node)
    return next(((*axis, loop) for loop in loops if _counts(loop, axis[1])), None) if axis else None


def _from_pieces(
    source: Source, statement: ast.stmt, node: ast.Subscript, dim: int, index: ast.Name
) -> Edits:
    """Unbind the tensor before the statement, and index its pieces in place of it."""
    whole = source.text(node.value)
    pieces = source.free_name(f"{whole}_pieces")
    yield from source.before(statement, f"{pieces} = {whole}.unbind({dim})")
    yield from source.wrap(node, f"{pieces}[{index.id}]")


def _unbound_in_a_list(source: Source, made: ast.ListComp) -> Edits:
    first, *inner = made.generators
    for node in within(made.elt, ast.Subscript) if source.is_sure_to_run(made) else ():
        if isinstance(node.value, ast.Name) and (axis := _axis(node)) and _counts(first, axis[1]):
            whole, (dim, index) = node.value.id, axis
            sizes = f"range({whole}.shape[{dim}])", f"range({whole}.size({dim}))"
            if node is made.elt and ast.unparse(first.iter) in sizes and not (first.ifs or inner):
                yield from source.wrap(made, f"list({whole}.unbind({dim}))")
            elif whole not in stored(made):
                yield from _from_pieces(source, source.statement(made), node, dim, index)


def _unbound(clue: Clue) -> Edits:
    source = source_of(clue.site.file)
    for made in source.at(clue.site.line, ast.ListComp):
        yield from _unbound_in_a_list(source, made)
    for node in source.at(clue.site.line, ast.Subscript):
        if isinstance(node.value, ast.Name) and (found := _counter(source, node)):
            (dim, index, loop), whole = found, node.value.id
            uses = [source.parents[use] for use in loads(loop, whole)]
            is_written = any(
                not isinstance(getattr(use, "ctx", ast.Load()), ast.Load) for use in uses
            )
            if whole not in stored(loop) and not is_written:
                yield from _from_pieces(source, loop, node, dim, index)


class Unbind(Pattern):
    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        return cls.each(seen, "unbind", ["select_in_loop"], _unbound)


def _is_private(source: Source, loop: ast.stmt, name: str, uses: Sequence[ast.AST]) -> bool:
    """Whether only these `uses` can read the variable while the loop runs."""
    scope = source.scope(loop)
    functions = (each for each in within(scope, ast.FunctionDef) if each is not scope)
    shares = any(
        loads(each, name) and name not in (*stored(each), *(a.arg for a in within(each, ast.arg)))
        for each in functions
    )
    return loads(loop, name) == uses and not shares


def _joined_once(clue: Clue) -> Edits:
    source = source_of(clue.site.file)
    for statement in source.at(clue.site.line, ast.Assign):
        loop = _loop_of(source, statement)
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=whole)],
                value=ast.Call(args=[ast.List(elts=given) | ast.Tuple(elts=given), *_]) as call,
            ) if loop and len(given) == 2 and word_of(call.func) in ("cat", "concat"):
                is_alone = _is_private(source, loop, whole, given[:1])
                is_alone &= stored(loop).count(whole) == 1
                dim = argument(call, 1, "dim")
                if is_alone and not (dim and within(dim, ast.Name)):
                    parts, along = (
                        source.free_name(f"{whole}_parts"),
                        f", {source.text(dim)}" if dim else "",
                    )
                    yield from source.before(loop, f"{parts} = [{whole}]")
                    yield from source.instead(statement, f"{parts}.append({source.text(given[1])})")
                    yield from source.after(
                        loop, f"{whole} = {source.text(call.func)}({parts}{along})"
                    )


class OneCat(Pattern):
    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        return cls.each(seen, "one_cat", ["cat_in_loop"], _joined_once)


def _counts_from_zero(loop: ast.For) -> bool:
    match loop.iter:
        case ast.Call(func=ast.Name(id="range" | "enumerate"), args=[_], keywords=[]):
            return True
    return False


def _stacked_once(clue: Clue) -> Edits:
    """For a tensor that every round writes one piece of, and that nothing else there touches.

    The pieces still go into that tensor, which may be longer, or of another type.
    """
    source = source_of(clue.site.file)
    for statement in source.at(clue.site.line, ast.Assign):
        match statement.targets:
            case [ast.Subscript(value=ast.Name(id=whole) as use) as target] if found := _counter(
                source, target
            ):
                dim, _, loop = found
                leaves = [*within(loop, ast.Break), *within(loop, ast.Continue)]
                is_whole = statement in loop.body and _counts_from_zero(loop) and not leaves
                is_new = any(whole in stored(each) for each in source.siblings(loop)[0])
                if is_whole and is_new and _is_private(source, loop, whole, [use]):
                    pieces = source.free_name(f"{whole}_pieces")
                    place = f"{whole}[{':, ' * dim}: len({pieces})]"
                    yield from source.before(loop, f"{pieces} = []")
                    yield from source.instead(
                        statement, f"{pieces}.append({source.text(statement.value)})"
                    )
                    yield from source.after(
                        loop, f"if {pieces}:\n    {place} = $torch.stack({pieces}, {dim})"
                    )


class OneStack(Pattern):
    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        return cls.each(seen, "one_stack", ["inplace_write_loop"], _stacked_once)


def _indices(node: ast.expr) -> ast.expr | None:
    """Those that it is the one-hot code of."""
    match node:
        case ast.Call(func=function, args=[indices, *_]) if word_of(function) == "one_hot":
            return indices
        case ast.Call(func=ast.Attribute(value=inner, attr=method)) if method in _CASTS:
            return _indices(inner)
    return None


def _lookup(source: Source, code: ast.expr, indices: str, biased: Mapping[str, bool]) -> Edits:
    """In place of the product or the layer that takes this code."""
    embedding = "$torch.nn.functional.embedding"
    match user := source.parents[code]:
        case ast.BinOp(left=left, op=ast.MatMult(), right=table) if left is code:
            yield from source.wrap(user, f"{embedding}({indices}, {source.text(table)})")
        case ast.Call(func=f, args=[left, table]) if left is code and word_of(f) in (
            "matmul",
            "mm",
        ):
            yield from source.wrap(user, f"{embedding}({indices}, {source.text(table)})")
        case ast.Call(func=layer, args=[_], keywords=[]) if word_of(layer) in biased:
            name = source.text(layer)
            rows = f"{embedding}({indices}, {name}.weight.T)"
            if biased[word_of(layer)]:
                is_an_operand = not isinstance(source.parents[user], ast.stmt | ast.Call)
                rows = f"({rows} + {name}.bias)" if is_an_operand else f"{rows} + {name}.bias"
            yield from source.wrap(user, rows)


def _linear_layers(seen: Observed) -> dict[str, bool]:
    """Whether each has a bias, by its attribute. Those that share one must be alike."""
    kinds = defaultdict[str, set[bool | None]](set)
    for module in (module for model in seen.models for module in model.modules()):
        for name, child in module.named_children():
            kinds[name].add(child.bias is not None if type(child) is nn.Linear else None)
    return {name: True in each for name, each in kinds.items() if each in ({True}, {False})}


def _looked_up(clue: Clue, biased: Mapping[str, bool] = {}) -> Edits:
    source = source_of(clue.site.file)
    for node in source.at(clue.site.line, ast.expr):
        if indices := _indices(node):
            yield from _lookup(source, node, source.text(indices), biased)
        elif isinstance(node, ast.Name) and loads(scope := source.scope(node), node.id) == [node]:
            earlier = source.siblings(source.statement(node))[0]
            match [each for each in earlier if node.id in stored(each)]:
                case [ast.Assign(value=value) as maker] if stored(scope).count(node.id) == 1:
                    indices = _indices(value)
                    is_kept = indices and not any(
                        name in stored(s)
                        for s in earlier
                        if s.lineno >= maker.lineno
                        for name in map(word_of, ast.walk(indices))
                    )
                    if (
                        indices
                        and is_kept
                        and (edits := list(_lookup(source, node, source.text(indices), biased)))
                    ):
                        yield from edits + source.instead(maker)


class Lookup(Pattern):
    """Look rows up, where a one-hot code is multiplied with them."""

    counts_on_modules = True

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        return cls.each(seen, "lookup", ["zeros"], partial(_looked_up, biased=_linear_layers(seen)))
