"""Making rewrites with LibCST, which keeps comments, layout, line ends and encodings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper, PositionProvider

from gradclock.profiler.patches.rewrites import IT, How, Rewrite, Uneditable
from gradclock.runner import notebooks
from gradclock.runner.cases import NOTEBOOK

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_ATOMS = cst.Name, cst.Attribute, cst.Call, cst.Subscript
_STATEMENTS = cst.SimpleStatementLine, cst.BaseCompoundStatement


def as_written(file: str) -> bytes:
    return (
        notebooks.source(Path(file)).encode()
        if file.endswith(NOTEBOOK)
        else Path(file).read_bytes()
    )


def _in_brackets(node: Any) -> Any:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _wrapped(node: Any, text: str) -> Any:
    around = cst.parse_expression(text)
    if not isinstance(node, _ATOMS) and f"{IT}." in text:
        node = _in_brackets(node)
    if IT not in text and node.lpar:
        return around.with_changes(lpar=node.lpar, rpar=node.rpar)
    return matchers.replace(around, matchers.Name(IT), node)


def _appended(items: Sequence[Any], new: Any) -> list[Any]:
    """Separated as the others are, so that one item to a line stays so."""
    if not items:
        return [new]
    *others, last = items
    comma = others[-1].comma if others else cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
    end = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else None
    end = end or getattr(last, "whitespace_after_arg", None)
    if not isinstance(end, cst.ParenthesizedWhitespace):
        return [*others, last.with_changes(comma=_bare(comma)), new.with_changes(comma=last.comma)]
    between = comma.whitespace_after
    if isinstance(between, cst.ParenthesizedWhitespace):  # the last item keeps its comment
        between = end.with_changes(last_line=between.last_line)
        end = end.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])
    has_comma = isinstance(last.comma, cst.Comma)
    closing = (
        {"comma": cst.Comma(whitespace_after=end)} if has_comma else {"whitespace_after_arg": end}
    )
    last = last.with_changes(
        comma=cst.Comma(whitespace_after=between), whitespace_after_arg=cst.SimpleWhitespace("")
    )
    return [*others, last, new.with_changes(**closing)]


def _bare(comma: cst.Comma) -> cst.Comma:
    """Without another item's comment."""
    space = comma.whitespace_after
    if isinstance(space, cst.ParenthesizedWhitespace):
        space = space.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])
    return comma.with_changes(whitespace_after=space)


def _with_argument(call: cst.Call, name: str, text: str) -> cst.Call:
    """Where `**options` may hold the keyword too, it goes in there, lest it be given twice."""
    value, args = cst.parse_expression(text), list(call.args)
    for index, arg in enumerate(args):
        if arg.keyword and arg.keyword.value == name:
            args[index] = arg.with_changes(value=value)
            return call.with_changes(args=args)
    if len(args) == 1 and isinstance(args[0].value, cst.GeneratorExp):
        args[0] = args[0].with_changes(value=_in_brackets(args[0].value))
    if spread := [index for index, arg in enumerate(args) if arg.star == "**"]:
        table = args[spread[-1]].value
        items = table.elements if isinstance(table, cst.Dict) else [cst.StarredDictElement(table)]
        table = cst.Dict([*items, cst.DictElement(cst.SimpleString(f'"{name}"'), value)])
        args[spread[-1]] = args[spread[-1]].with_changes(value=table)
        return call.with_changes(args=args)
    return call.with_changes(args=_appended(args, cst.Arg(value, cst.Name(name), _TIGHT)))


def _parsed(text: str) -> list[Any]:
    module = cst.parse_module(f"{text}\n")
    statements = list(module.body)
    if statements and module.header:
        statements[0] = statements[0].with_changes(leading_lines=module.header)
    return statements


def _rewritten_statement(node: Any, rewrites: Mapping[How, list[Rewrite]]) -> list[Any]:
    """Its blank lines stay at the top, and its comments stay with it."""
    blank = [line for line in node.leading_lines if not line.comment]
    comments = [line for line in node.leading_lines if line.comment]
    before = [new for each in rewrites[How.BEFORE] for new in _parsed(each.text)]
    leading = comments if before else node.leading_lines
    for each in rewrites[How.DECORATE]:
        node = node.with_changes(decorators=[cst.Decorator(cst.parse_expression(each.text))])
    own = [node.with_changes(leading_lines=[])]
    for each in rewrites[How.INSTEAD]:
        own = _parsed(each.text)
        if own and isinstance(node, cst.SimpleStatementLine):
            own[-1] = own[-1].with_changes(trailing_whitespace=node.trailing_whitespace)
    for each in rewrites[How.WITHIN]:
        own = [cst.With([cst.WithItem(cst.parse_expression(each.text))], cst.IndentedBlock(own))]
    if own:
        own[0] = own[0].with_changes(leading_lines=leading)
    if before:
        before[0] = before[0].with_changes(leading_lines=[*blank, *before[0].leading_lines])
    return [*before, *own, *(new for each in rewrites[How.AFTER] for new in _parsed(each.text))]


class _Rewriting(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, rewrites: Iterable[Rewrite]) -> None:
        self.left = defaultdict[tuple[int, ...], list[Rewrite]](list)
        for rewrite in rewrites:
            self.left[rewrite.span].append(rewrite)
        self.joining: set[Any] = set()

    def _joined(self, statements: Sequence[Any]) -> list[Any]:
        body: list[Any] = []
        for statement in statements:
            if statement not in self.joining:
                body.append(statement)
            elif isinstance(block := body[-1], cst.With):
                body[-1] = block.with_deep_changes(block.body, body=[*block.body.body, statement])
            else:
                raise Uneditable("another edit lies within its block")
        return body

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        node, is_statement = updated_node, isinstance(original_node, _STATEMENTS)
        if isinstance(node, cst.IndentedBlock):
            return node.with_changes(body=self._joined(node.body))
        if not (is_statement or isinstance(original_node, cst.BaseExpression)):
            return node
        at = self.get_metadata(PositionProvider, original_node)
        span = at.start.line, at.start.column, at.end.line, at.end.column
        by_how = defaultdict[How, list[Rewrite]](list)
        for rewrite in self.left.pop(span[:2] if is_statement else span, ()):
            by_how[rewrite.how].append(rewrite)
        if is_statement and by_how:
            statements = _rewritten_statement(node, by_how)
            self.joining.update(statements if by_how[How.JOIN] else ())
            return cst.FlattenSentinel(statements)
        for each in by_how[How.ARGUMENT]:
            node = _with_argument(node, each.name, each.text)
        for each in by_how[How.WRAP]:
            node = _wrapped(node, each.text)
        return node


def applied(sources: Mapping[str, bytes], rewrites: Iterable[Rewrite]) -> dict[str, bytes]:
    """`sources` has the files that were edited before, and the result has those too."""
    edited, distinct = dict(sources), list(dict.fromkeys(rewrites))
    for file in {rewrite.file for rewrite in distinct}:
        before = edited.get(file) or as_written(file)
        rewriting = _Rewriting(rewrite for rewrite in distinct if rewrite.file == file)
        try:
            module = cst.parse_module(before)
            edited[file] = MetadataWrapper(module).visit(rewriting).bytes
            compile(edited[file], file, "exec", dont_inherit=True)
        except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, RecursionError):
            raise Uneditable(f"the edit to {Path(file).name} could not be written") from None
        if rewriting.left or module.bytes != before:
            raise Uneditable(f"{Path(file).name} could not be edited with its layout kept")
    return edited
