"""What a fix is, and what it may know of a loop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from torch import nn

from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Clue, Evidence
from gradclock.profiler.later import Later
from gradclock.profiler.observer import Observer
from gradclock.profiler.requests import Proposal
from gradclock.runner.cases import Edit
from gradclock.runner.loops.changes import Change
from gradclock.runner.workers.pickling import pickled
from gradclock.torch_ext.frames import shown

AT_THE_START = "at the start"
LEAST_SHARE = 0.05  # of a phase, for a change to it to matter


class Model(NamedTuple):
    """A module that no other module calls."""

    number: int  # in the order of their first calls
    module: nn.Module
    variable: str  # what the loop's code calls it


def place(how: str, site: Site) -> str:
    """Words for `Fix.where`, as in "in place of train.py:12"."""
    return f"{how} {shown(site.file)}:{site.line}"


@dataclass
class Observed:
    """A loop that has been observed. `later` is None where every step is like the first."""

    observer: Observer
    clues: list[Clue]
    models: list[Model]
    later: Later | None

    @property
    def evidence(self) -> Evidence:
        return self.observer.evidence

    def clue(self, *causes: str) -> Clue | None:
        """The first that has one of these causes."""
        return next((clue for clue in self.clues if clue.cause in causes), None)

    def share(self, phase: str) -> float:
        """Of a step's time."""
        return self.evidence.share(lambda spot: spot.phase == phase, wall=True)

    def maker(self, made: object) -> Site:
        """The line that built a module, a loader or an optimizer."""
        return self.observer.makers.site(made, self.observer.default)

    def after(self, *made: object) -> str:
        """Words for a place at which all of these exist."""
        return place("after the statement at", max(map(self.maker, made)))


@dataclass(kw_only=True)
class Fix(Change):
    """A change that may make a loop faster.

    `find` says when it applies, `at_start` and `on_model` make it, and its fields show it.
    """

    name: str
    code: str  # the lines to paste
    where: str = AT_THE_START
    advice: str = ""  # in words, if its clue does not say how to make it
    condition: str = ""  # what later training must not do, if its code suggests that it might
    clue: Clue | None = None  # what it mends. A new one becomes a finding.
    by_gradient: bool = True  # whether one gradient of a factory can show that it is right

    keeps_result: ClassVar = True  # false if it rounds otherwise, which is the user's choice
    compiles: ClassVar = False
    rivals: ClassVar = ""  # of the fixes that share this word, only one can be made
    method: ClassVar = ""  # another method for a factory to use

    @classmethod
    def find(cls, seen: Observed) -> Iterator["Fix"]:
        """Each way in which it applies to this loop."""
        return iter(())

    def proposal(self) -> Proposal:
        """The same as plain data, for the process that has no torch."""
        data = pickled(replace(self, clue=None))
        edit = Edit(data, self.keeps_result, self.compiles, self.by_gradient)
        words = self.where, self.code, self.advice, self.condition
        return Proposal(self.name, edit, *words, self.rivals or self.name, self.method)


@dataclass(kw_only=True)
class ModelFix(Fix):
    """A fix that changes some of the loop's models, each in the same way."""

    numbers: tuple[int, ...]

    @classmethod
    def of(cls, seen: Observed, models: list[Model], line: str, **more: Any) -> Iterator[Fix]:
        """One for all these models, if there are any. In `line`, `{0}` is a model's variable."""
        if models:
            yield cls(
                code="\n".join(line.format(model.variable) for model in models),
                where=seen.after(*(model.module for model in models)),
                numbers=tuple(model.number for model in models),
                **more,
            )

    def on_model(self, number: int, model: nn.Module) -> None:
        if number in self.numbers:
            self.change(model)

    def change(self, model: nn.Module) -> None:
        raise NotImplementedError
