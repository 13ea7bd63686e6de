"""Rewrites that let attention run in one kernel, which never forms its matrix."""

import ast
import math
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from gradclock.profiler.fixes.base import Edits, Fix, Pattern
from gradclock.profiler.fixes.observed import Observed, seconds
from gradclock.profiler.patches.rewrites import Uneditable
from gradclock.profiler.patches.source import Source, keyword, loads, names, stored, within
from gradclock.profiler.upcoming import word_of

_MASKED = 1e9  # a score below minus this much gets no weight
_MINUS_INFINITY = re.compile(r"-\w+\.inf|-float\('inf'\)|float\('-inf'\)", re.IGNORECASE)
_EVEN_ROWS = """\
{hidden} = {mask}
{is_empty} = {hidden}.all(-1, keepdim=True)  # such a row attends to every key alike
{queries}, {allowed} = {given}.masked_fill({is_empty}, 0), ~{hidden} | {is_empty}"""


def _drops_weights(source: Source, call: ast.Call) -> bool:
    match source.parents[call]:
        case ast.Subscript(slice=ast.Constant(value=0)):
            return True
        case ast.Assign(targets=[ast.Tuple(elts=[_, ast.Name(id=weights)])]):
            return not loads(source.scope(call), weights)
    return False


def _attending(seen: Observed) -> Iterator[tuple[Source, ast.stmt]]:
    """The simple statements that themselves take a softmax."""
    for source, statement, ops in seen.ran:
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        own = (op for op in ops if op.site.file == source.file and op.site.line in lines)
        if not hasattr(statement, "body") and any("softmax" in op.name for op in own):
            yield source, statement


def _share_of_matrices(seen: Observed) -> float:
    """That of the operators which work at the size of a softmax over a batch of matrices."""
    ops = seen.evidence.plain.ops
    sizes = {
        op.largest for op in ops if op.name.endswith("_softmax") and len(op.inputs[0].shape) > 2
    }
    return seconds(op for op in ops if op.largest in sizes) / (seconds(ops) or 1)


class NoWeights(Pattern):
    """Tell a `MultiheadAttention` that nothing reads its weights."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        calls = [
            (source, call)
            for source, statement in _attending(seen)
            if "multi_head_attention_forward"
            in seen.evidence.trace.callees.get((source.file, statement.lineno), ())
            for call in within(statement, ast.Call)
            if _drops_weights(source, call) and not keyword(call, "need_weights")
        ]
        if calls:
            edits = (
                e for source, c in calls for e in source.set_argument(c, "need_weights", "False")
            )
            saves, condition = _share_of_matrices(seen), seen.if_a_model_is_altered()
            yield cls(name="no_attention_weights", edits=edits, saves=saves, condition=condition)


def _product(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    match node:
        case ast.BinOp(left=left, op=ast.MatMult(), right=right):
            return left, right
        case ast.Call(func=function, args=args) if word_of(function) in ("matmul", "bmm"):
            *_, left, right = getattr(function, "value", function), *args
            return left, right
    return None


def _subject(call: ast.Call) -> tuple[ast.expr, list[ast.expr]]:
    """What it works on and its other arguments, whether it is a method or a function."""
    owner = getattr(call.func, "value", None)
    if owner is None or word_of(owner) in ("torch", "F", "functional", "self"):
        return call.args[0], call.args[1:]
    return owner, call.args


@dataclass
class _Chain:
    """The way back from attention's weights to the product of queries and keys."""

    source: Source
    earlier: list[ast.stmt]  # that may still hold a link
    links: list[ast.stmt] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    scale: str = "1.0"
    has_softmax: bool = False
    hidden: ast.expr | None = None  # the mask
    is_finite: bool = False  # whether the scores that it hides are set to a number
    test: ast.expr | None = None  # under which the mask applies

    def _variable(self, name: str) -> tuple[str, str] | None:
        while self.earlier and name not in stored(self.earlier[-1]):
            self.earlier.pop()
        match self.earlier.pop() if self.earlier else None:
            case ast.Assign(targets=[ast.Name()], value=value) as link:
                self.links.append(link)
                return self.follow(value)
            case ast.If(test=test, body=[ast.Assign(value=ast.Call() as call)], orelse=[]) as link:
                self.links.append(link)
                is_mask = (
                    word_of(call.func) == "masked_fill" and ast.unparse(_subject(call)[0]) == name
                )
                if is_mask and (found := self.follow(call)):
                    self.test = test
                    return found
        return None

    def _call(self, call: ast.Call) -> tuple[str, str] | None:
        text, word = self.source.text, word_of(call.func)
        subject, rest = _subject(call)
        if word == "softmax" and not self.has_softmax:
            dim = rest[0] if rest else keyword(call, "dim")
            self.has_softmax = dim is not None and ast.unparse(dim) == "-1"
            return self.follow(subject) if self.has_softmax else None
        if "drop" in word and not (self.has_softmax or rest or call.keywords or self.options):
            self.options["dropout_p"] = (
                f"{text(call.func)}.p if {text(call.func)}.training else 0.0"
            )
            return self.follow(subject)
        if word == "masked_fill" and self.has_softmax and len(rest) == 2 and self.scale == "1.0":
            value = ast.unparse(rest[1])
            with suppress(ValueError):
                self.is_finite = -math.inf < float(value) <= -_MASKED
            if not self.hidden and (self.is_finite or _MINUS_INFINITY.fullmatch(value)):
                self.hidden = rest[0]
                return self.follow(subject)
        return None

    def follow(self, node: ast.expr) -> tuple[str, str] | None:
        """The queries and the keys, if every link is one that the fused kernel has."""
        if self.has_softmax and (factors := _product(node)):
            match factors[1]:
                case ast.Call(func=ast.Attribute(value=keys, attr="transpose"), args=dims):
                    last_two = {*map(ast.unparse, dims)} in ({"-1", "-2"}, {"1", "2"}, {"2", "3"})
                case ast.Attribute(value=keys, attr="mT"):
                    last_two = True
                case _:
                    return None
            return (self.source.text(factors[0]), self.source.text(keys)) if last_two else None
        match node:
            case ast.Name(id=name):
                return self._variable(name)
            case ast.BinOp(op=ast.Mult() | ast.Div() as op) if (
                self.has_softmax and self.scale == "1.0"
            ):
                is_division = isinstance(op, ast.Div)
                self.scale = (
                    f"1 / {self.source.atom(node.right)}"
                    if is_division
                    else self.source.text(node.right)
                )
                return self.follow(node.left)
            case ast.Call() if node.args or keyword(node, "dim"):
                return self._call(node)
        return None


def _is_read_elsewhere(source: Source, links: list[ast.stmt], product: ast.expr) -> bool:
    own = {node for each in (*links, product) for node in ast.walk(each)}
    written = {name for link in links for name in stored(link)}
    statement, first = source.statement(product), min(link.lineno for link in links)
    rebinds = {*stored(statement)}  # what follows reads its result
    for use in (use for name in written for use in loads(source.scope(product), name)):
        is_later = use.lineno > (statement.end_lineno or 0)
        if use not in own and use.lineno >= first and not (is_later and use.id in rebinds):
            return True
    between = [s for s in source.siblings(statement)[0] if s.lineno > first and s not in links]
    return any(
        {*stored(s)} & names(link) for s in between for link in links if link.lineno < s.lineno
    )


def _masking(source: Source, chain: _Chain, queries: str) -> tuple[str, str, str]:
    """The lines that come first, the queries, and the mask as the fused kernel takes it.

    Where a number hides a whole row, that row's weights are even, and the kernel's would be zero.
    """
    if not chain.hidden:
        return "", queries, ""
    test = chain.test and source.text(chain.test)
    if not chain.is_finite:
        return (
            "",
            queries,
            f"~{source.atom(chain.hidden)}" + (f" if {test} else None" if test else ""),
        )
    new = {name: source.free_name(name) for name in ("hidden", "is_empty", "queries", "allowed")}
    given = queries if queries.isidentifier() else f"({queries})"
    lines = _EVEN_ROWS.format(mask=source.text(chain.hidden), given=given, **new)
    if test:
        unmasked = f"{new['queries']}, {new['allowed']} = {queries}, None"
        lines = f"{unmasked}\nif {test}:\n{textwrap.indent(lines, '    ')}"
    return lines, new["queries"], new["allowed"]


def _fused(source: Source, softmax: ast.stmt) -> Edits:
    for statement in (softmax, *source.siblings(softmax)[1]):
        for node in within(statement, ast.expr) if not hasattr(statement, "body") else ():
            if not (factors := _product(node)):
                continue
            chain = _Chain(source, source.siblings(statement)[0])
            found = chain.follow(factors[0])
            if found and not (chain.links and _is_read_elsewhere(source, chain.links, node)):
                lines, queries, mask = _masking(source, chain, found[0])
                options = {"attn_mask": mask} | chain.options | {"scale": chain.scale}
                named = (f"{key}={value}" for key, value in options.items() if value)
                given = ", ".join([queries, found[1], source.text(factors[1]), *named])
                yield from source.before(statement, lines) if lines else ()
                yield from source.wrap(
                    node, f"$torch.nn.functional.scaled_dot_product_attention({given})"
                )
                yield from (edit for link in chain.links for edit in source.instead(link))
                return


class FusedAttention(Pattern):
    """Replace attention that is written out."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        with suppress(Uneditable):
            if edits := [edit for found in _attending(seen) for edit in _fused(*found)]:
                saves, condition = _share_of_matrices(seen), seen.if_a_model_is_altered()
                yield cls(name="fused_attention", edits=edits, saves=saves, condition=condition)
