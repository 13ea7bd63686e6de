"""What a fix is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from gradclock.profiler.evidence import Clue
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.patches.rewrites import Rewrite, Uneditable
from gradclock.profiler.requests import Proposal

LEAST_SHARE = 0.05  # of a phase, for a change to it to matter
Edits = Iterator[Rewrite]


@dataclass(kw_only=True)
class Fix:
    """An edit to the user's source that may make a loop faster or smaller."""

    name: str
    edits: Iterable[Rewrite]  # going through them may raise `Uneditable`
    advice: str = ""  # in words, if its clue does not say how to make it
    condition: str = ""  # what later training must not do, if its code suggests that it might
    clue: Clue | None = None  # what it mends. A new one becomes a finding.
    saves: float | None = None  # the share of the time that it could. By default, its clue's.
    frees: int = 0  # bytes, if it is for memory
    start_s: float = 0  # that it adds to the script's start
    by_gradient: bool = True  # whether one gradient of a factory can show that it is right

    keeps_result: ClassVar = True  # false if it rounds otherwise, which is the user's choice
    compiles: ClassVar = False
    in_explain: ClassVar = True  # whether `explain` tries it on a factory
    rivals: ClassVar = ""  # of the fixes that share this word, only one can be made
    has_workers: ClassVar = False  # whether it gives a loader any, which makes timing slow
    phase: ClassVar = ""  # of a step, if it changes no other
    method: ClassVar = ""  # another method for a factory to use

    @classmethod
    def find(cls, seen: Observed) -> Iterator["Fix"]:
        """Each way in which it applies to this loop."""
        return iter(())

    def proposal(self) -> Proposal:
        """The same as plain data, for the process that has no torch."""
        try:
            rewrites, refusal = tuple(self.edits), ""
        except Uneditable as error:
            rewrites, refusal = (), str(error)
        return Proposal(
            name=self.name,
            rewrites=rewrites,
            refusal=refusal or ("" if rewrites or self.method else "no line for it was found"),
            advice=self.advice,
            condition=self.condition,
            saves=self.saves if self.saves is not None else self.clue.share if self.clue else 1,
            frees=self.frees,
            start_s=self.start_s,
            keeps_result=self.keeps_result,
            compiles=self.compiles,
            by_gradient=self.by_gradient,
            in_explain=self.in_explain,
            rivals=self.rivals or self.name,
            method=self.method,
            has_workers=self.has_workers,
            phase=self.phase,
        )


class Pattern(Fix):
    """A rewrite of a piece of code that a finding points to. It is offered only where it fits."""

    in_explain = False
    counts_on_modules: ClassVar = False  # doing as they were seen to, with no hook on them

    @classmethod
    def each(
        cls, seen: Observed, name: str, causes: Iterable[str], write: Callable[[Clue], Edits]
    ) -> Iterator[Fix]:
        """One for each clue with such a cause, if `write` finds something to edit."""
        count, condition = 0, seen.if_a_model_is_altered() if cls.counts_on_modules else ""
        for clue in (clue for clue in seen.clues if clue.cause in causes):
            try:
                edits = list(write(clue))
            except Uneditable:
                continue
            if edits:
                count += 1
                numbered = name + f"_{count}" * (count > 1)
                yield cls(name=numbered, edits=edits, clue=clue, condition=condition)
