"""What a fix may know of a loop, and the places in its code that many fixes edit."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import nn

from gradclock.profiler import words
from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Clue, Evidence, Op
from gradclock.profiler.observer import Observer
from gradclock.profiler.patches import bindings
from gradclock.profiler.patches.bindings import Made, source_of
from gradclock.profiler.patches.rewrites import Rewrite, Uneditable
from gradclock.profiler.patches.source import Source, keyword, within
from gradclock.profiler.upcoming import word_of
from gradclock.results.memory import MemoryFinding
from gradclock.runner.factories.importing import user_modules


class Ran(NamedTuple):
    """A statement, with the operators of the recorded steps that ran in it or in its callees."""

    source: Source
    statement: ast.stmt
    ops: list[Op]


@dataclass
class Observed:
    """A loop that has been observed. Its `models` are the modules that no other module calls."""

    observer: Observer
    clues: list[Clue]
    models: list[nn.Module]
    memory: list[MemoryFinding]

    def __post_init__(self) -> None:
        self.later = self.observer.later  # None for a factory, whose every step is like the first

    @property
    def evidence(self) -> Evidence:
        return self.observer.evidence

    def clue(self, *causes: str) -> Clue | None:
        """The first that has one of these causes."""
        return next((clue for clue in self.clues if clue.cause in causes), None)

    def share(self, *phases: str) -> float:
        """Of a step's time."""
        return self.evidence.share(lambda spot: spot.phase in phases, wall=True)

    def if_more_gradients(self) -> str:
        """A condition for doing without a graph, if code that has not run may want it."""
        line = self.evidence.later_steps or self.evidence.later_backward
        return (
            f"{words.place(line)}, which has not run, needs none of these gradients" if line else ""
        )

    def if_a_model_is_altered(self) -> str:
        """A condition for counting on what its modules were seen to do."""
        doubt = self.later.may_alter(self.models) if self.later else ""
        return doubt and f"the model gets no hooks or other settings later, and {doubt}"

    def if_a_model_is_copied(self) -> str:
        """A condition for giving a model a function, which a copy would share and a file refuse."""
        copies = [each for each in self.calls("deepcopy", "AveragedModel") if each.node.args]
        saves = (each for each in self.calls("save", "dump") if each.node.args)
        variables = self.later.variables if self.later else []
        names = {name for name, value in variables if isinstance(value, nn.Module)} | {"model"}
        for source, call in (*copies, *saves):
            if word_of(call.args[0]) in names:
                return f"no model is copied or saved whole, and {source.place(call)} does that"
        return ""

    def maker(self, made: object) -> Site:
        """The line that built a module, a loader or an optimizer."""
        return self.observer.makers.site(made, self.observer.default)

    def constructor(self, made: object) -> Made:
        """The call that built it. This and the methods below may raise `Uneditable`."""
        return bindings.constructor(self.observer.makers, made)

    def set_argument(self, made: object, name: str, value: str) -> Iterator[Rewrite]:
        source, call = self.constructor(made)
        yield from source.set_argument(call, name, value)

    def after(self, modules: Iterable[nn.Module], code: str) -> Iterator[Rewrite]:
        """Lines that follow each module's making. In them, `{0}` is its name."""
        for module in modules:
            factory = self.observer.factory
            builder = factory and factory.built.work.model is module and self._factory
            found = bindings.as_returned(*builder) if builder else None
            found = found or bindings.binding(self.observer.makers, self.later, module)
            yield from found.then(code)

    @cached_property
    def _factory(self) -> tuple[Source, ast.FunctionDef] | None:
        source, line = source_of(self.observer.default.file), self.observer.default.line
        for function in within(source.tree, ast.FunctionDef):
            if line in (function.lineno, *(each.lineno for each in function.decorator_list)):
                return source, function
        return None

    def at_the_start(self, code: str) -> Iterator[Rewrite]:
        """After a script's imports, or as a factory's first line."""
        if self.later and self.later.lines:
            source = source_of(self.later.lines[-1][0])
            yield from source.after(source.last_import, f"\n{code}")
        elif self._factory:
            source, function = self._factory
            yield from source.before(function.body[bool(ast.get_docstring(function))], code)

    @cached_property
    def sources(self) -> list[Source]:
        """The user's files that the loop has imported."""
        running = dict(self.later.lines) if self.later else {self.observer.default.file: 0}
        found = []
        for file in dict.fromkeys([*running, *user_modules().values()]):
            with suppress(Uneditable):
                found.append(source_of(file))
        return found

    def calls(self, *endings: str) -> list[Made]:
        """The user's calls of anything whose name ends so."""
        calls = (Made(each, call) for each in self.sources for call in within(each.tree, ast.Call))
        return [made for made in calls if word_of(made.node.func).endswith(endings)]

    def library_argument(self, ending: str, name: str, value: str) -> Iterator[Rewrite]:
        """For a library that runs the loop, as in its `TrainingArguments`."""
        if len(calls := self.calls(ending)) != 1:
            raise Uneditable("a library builds it, from settings that your code does not write")
        yield from calls[0].source.set_argument(calls[0].node, name, value)

    def set_default(self, given: ast.expr, old: object, new: str) -> list[Rewrite]:
        """Of the flag that this reads, as `args.workers` does. Nothing unless its default holds."""
        found = []
        for source, call in self.calls("add_argument"):
            flags = [str(getattr(each, "value", "")) for each in call.args]
            names = [flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")]
            name = getattr(keyword(call, "dest"), "value", None) or next(iter(names), "")
            if isinstance(given, ast.Attribute) and name == given.attr:
                is_typed = any(word.partition("=")[0] in flags for word in sys.argv)
                holds = getattr(keyword(call, "default"), "value", None) == old and not is_typed
                found.append(source.set_argument(call, "default", new) if holds else [])
        return list(found[0]) if len(found) == 1 else []

    def turned_off(self, *keywords: str) -> Iterator[Rewrite]:
        """Wherever one of these is given as True."""
        for source in self.sources:
            for each in within(source.tree, ast.keyword):
                if each.arg in keywords and getattr(each.value, "value", None) is True:
                    yield from source.wrap(each.value, "False")

    @cached_property
    def ran(self) -> list[Ran]:
        """The simple statements, loops and functions that ran operators, outermost first."""
        by_file = defaultdict[str, dict[int, list[Op]]](lambda: defaultdict(list))
        for trace in (self.evidence.plain, *self.evidence.rare):
            for (file, line), spans in trace.spans.items():
                by_file[file][line] += [trace.ops[i] for span in spans for i in span]
        found = []
        for source in (each for each in self.sources if each.file in by_file):
            lines = by_file[source.file]
            for statement in within(source.tree, ast.stmt):
                own = (
                    n
                    for n in range(statement.lineno, (statement.end_lineno or 0) + 1)
                    if n in lines
                )
                if ops := list(dict.fromkeys(op for line in own for op in lines[line])):
                    found.append(Ran(source, statement, ops))
        return sorted(found, key=lambda each: -len(each.ops))


def outermost(ran: Iterable[Ran]) -> Iterator[Ran]:
    """Without those whose operators belong to an earlier one."""
    taken = set[Op]()
    for each in ran:
        if taken.isdisjoint(each.ops):
            taken.update(each.ops)
            yield each


def seconds(ops: Iterable[Op]) -> float:
    return sum(op.seconds for op in ops)
