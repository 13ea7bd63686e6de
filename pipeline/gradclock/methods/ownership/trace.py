"""What following the samples through one pass has shown.

An operator that puts several samples together makes a total, which can be redone for each sample.
One that gives such a value back to the samples, or crosses them, mixes them. What leaves the
operators, as a value that Python reads does, raises a doubt: see `alone.py`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.ownership.calls import map_operands
from gradclock.methods.ownership.labels import Labels
from gradclock.methods.ownership.operators import Operator
from gradclock.methods.ownership.outcomes import Kind, Outcome, kind_of
from gradclock.methods.ownership.places import Place, Site
from gradclock.methods.ownership.totals import Cut, Operand, Step
from gradclock.methods.problem import Problem
from gradclock.methods.snapshot import State
from gradclock.methods.watch import home
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import named_arguments, write_count

READ = "reads values of the batch into Python"
BY_PLACE = "treats the samples by their place in the batch"
_CASTS = {"_to_copy", "clone"}  # precision and layout decide whether these run
_WEIGHINGS = {"mul", "div", "index", "gather", "index_select"}


class Event(NamedTuple):
    """A call of an operator. Where it overwrote a shared tensor, the arguments hold a copy."""

    operator: Operator
    args: tuple
    kwargs: dict
    results: list[Tensor]

    def argument(self, name: str, position: int | None) -> Any:
        return self.kwargs[name] if position is None else self.args[position]


class Mixing(NamedTuple):
    place: Place
    only_weighs: bool  # a count of the batch scales the terms of a loss, as in a mean


@dataclass(eq=False)
class Doubt:
    cause: str
    site: Site
    place: Place
    total: Step | None = None  # if Python read one. A sample alone may have the same value
    value: Tensor | None = None
    each: int | None = None  # if it read a size: how many entries each sample has, if as many
    before_weights: bool = False  # whether a weight, or the caller's loss, comes after it


class Number(NamedTuple):
    """One that an elementwise operator got for all the samples."""

    value: complex | Tensor
    on_total: bool


class Trace:
    def __init__(self, size: int, problem: Problem | None = None) -> None:
        """With the problem, it can save the model's state."""
        self.size, self.labels, self._unsaved = size, Labels(), problem
        self.state: State | None = None  # the model's, before it had any value to keep
        self.has_hooks = False  # on the gradient of a tensor
        self.inputs: list[tuple[Tensor, int]] = []  # with how often each had been written
        self.path: set[Site] = set()
        self.calls: list[Any] = []  # each operator with its shapes and plain arguments, hashed
        self.uses: set[tuple[Site, int]] = set()  # with how many operands came from samples
        self.with_gradient = Counter[tuple[str, int]]()  # the samples' operands, by line
        self.numbers: dict[Site, list[Number]] = {}
        self.options: dict[Site, set[tuple[str, str]]] = {}  # by name
        self.doubts: list[Doubt] = []
        self.mixings: dict[Any, Mixing] = {}  # by a tensor's memory
        self.totals: dict[int, Step] = {}  # by the id of the result, which the step keeps alive
        self.picked: set[int] = set()  # the lengths that depend on values
        self.is_steered = False  # whether values have chosen which samples go where
        self.cut = False  # whether the code that runs now gets each sample by itself
        self.top: FrameType | None = None  # the frame that called that code

    def way(self) -> int:
        """The same for two passes that ran the same operators from the same lines."""
        return hash(frozenset(self.path))

    def changed_its_input(self) -> bool:
        return any(write_count(tensor) != count for tensor, count in self.inputs)

    def counting(self) -> Iterator[tuple[Site, int, Number]]:
        """The numbers that meet floating-point values or totals, with their order at the site."""
        for site, numbers in self.numbers.items():
            for i, number in enumerate(numbers):
                if site.on_values or number.on_total:
                    yield site, i, number

    def read_numbers(self) -> None:
        """Put its value in the place of each tensor."""
        for numbers in self.numbers.values():
            numbers[:] = [
                Number(value.item() if isinstance(value, Tensor) else value, on_total)
                for value, on_total in numbers
            ]

    def total(self, tensor: Tensor) -> Step | None:
        return self.totals.get(id(tensor))

    def mixing(self, tensor: Tensor) -> Mixing | None:
        found = self.mixings.get(home(tensor)) if self.mixings else None
        return found if found and kind_of(self.labels.owners(tensor)).has_several else None

    def end_of_model(self) -> None:
        """Only the caller's loss follows. So nothing until now was a part of the loss."""
        self.mixings = {at: Mixing(found.place, False) for at, found in self.mixings.items()}
        for doubt in self.doubts:
            doubt.before_weights = True

    def doubt(self, cause: str, site: Site, tensor: Tensor | None = None) -> None:
        """With the tensor, if Python has read it."""
        is_own = tensor is None or kind_of(self.labels.owners(tensor)) is Kind.OWN
        if self.cut and is_own:
            return
        if tensor is not None and (total := self.total(tensor)):
            self._add(Doubt(cause, site, Place.here(self.top), total, tensor.detach().clone()))
        elif not any(d.site == site and not (d.total or d.before_weights) for d in self.doubts):
            self._add(Doubt(cause, site, Place.here(self.top)))

    def save_state(self) -> None:
        """Once in a pass."""
        if problem := self._unsaved:
            self._unsaved, known = None, len(self.doubts)
            self.state = problem.state()
            problem.earlier.append(self.state)
            del self.doubts[known:]  # saving looks at the tensors too

    def _add(self, doubt: Doubt) -> None:
        self.save_state()
        self.doubts.append(doubt)

    def note(self, site: Site, outcome: Outcome, event: Event, with_gradient: int) -> None:
        """Before the results get their labels."""
        operator, on_total = event.operator, False
        if not outcome.is_plain or (self.doubts and not self.doubts[-1].before_weights):
            on_total = self._follow(site, outcome, event)
        if self.totals and operator.writes and not on_total:
            self._forget_overwritten(event)
        if self.cut or operator.name in _CASTS:
            return
        self.path.add(site)
        self.with_gradient[site.file, site.line] += with_gradient
        self.uses.add((site, outcome.use.operands))
        if 0 < outcome.use.samples < self.size and not self.is_steered:
            self._by_place(site)
        for name, position in outcome.options:
            if value := event.argument(name, position):  # a zero may also have been left out
                self.options.setdefault(site, set()).add((name, str(value)))
        for name, position in outcome.numbers:
            value = event.argument(name, position)
            if on_total and type(value) is int and value in self.picked:  # as in `kl_div`
                self.doubt(READ, site)
            if on_total and (step := self.total(event.results[0])):
                step.numbers[name] = site, len(self.numbers.get(site, ()))
            self.numbers.setdefault(site, []).append(Number(value, on_total))

    def note_on_shared(self, site: Site, args: Iterable[Any]) -> None:
        """The numbers of an operator on no sample's values. They may hold the batch's size too."""
        numbers = [Number(value, False) for value in args if type(value) in (int, float)]
        self.numbers.setdefault(site, []).extend(numbers)

    def _follow(self, site: Site, outcome: Outcome, event: Event) -> bool:
        """Returns whether the result is a total."""
        arguments = named_arguments(event.operator.op, event.args, event.kwargs)
        operands = list(zip(batch.tensors(arguments), outcome.operands, strict=False))
        has_weight = event.results[0].numel() > 1 and any(
            kind is Kind.SHARED and tensor.requires_grad for tensor, kind in operands
        )
        for doubt in self.doubts if has_weight else ():
            doubt.before_weights = True
        if outcome.doubt:
            self.doubt(outcome.doubt, site)
        if outcome.picked is not None:
            self.picked.add(outcome.picked)
            self.is_steered = True
        if site.operator == "scatter":
            self._after_one_hot(site, event)
        if not outcome.kind.has_several:
            return False
        several = [tensor for tensor, kind in operands if kind.has_several]
        own = [tensor for tensor, kind in operands if kind in (Kind.OWN, Kind.MIXED)]
        if earlier := [self.mixings[at] for at in map(home, several) if at in self.mixings]:
            worst = min(earlier, key=lambda mixing: mixing.only_weighs)
            self._mix(event, Mixing(worst.place, worst.only_weighs and not has_weight))
        elif (
            not own or outcome.terms is not None or all(t.numel() == 1 for t in own + event.results)
        ):
            self.add_total(event, outcome.terms)
            return True
        else:
            weighs = site.operator in _WEIGHINGS or "reduction" in arguments
            is_count = bool(several) and not any(tensor.requires_grad for tensor in several)
            self._mix(event, Mixing(Place.here(self.top), weighs and is_count))
        return False

    def _after_one_hot(self, site: Site, event: Event) -> None:
        """It reads the extremes to test its input. It may also take its width from the largest."""
        width = event.results[0].shape[-1:]
        for doubt in [doubt for doubt in self.doubts if doubt.site[1:3] == site[1:3]]:
            if (total := doubt.total) is None:
                is_test = self.size == 1  # the extremes of one sample are no total
            elif total.name == "aminmax" and home(total.operands[0].tensor) == home(event.args[2]):
                is_test = not (total.place and doubt.value is not None and doubt.value + 1 in width)
                doubt.each = width[0]
            else:
                continue
            self.path.add(site._replace(operator=f"one_hot{width}", on_values=True))
            if is_test:
                self.doubts.remove(doubt)

    def _mix(self, event: Event, mixing: Mixing) -> None:
        for result in event.results:
            self.mixings[home(result)] = mixing

    def add_total(self, event: Event, terms: Any = None) -> None:
        """A total that comes from one without a step gets none either."""
        operator, lost = event.operator, []

        def operand(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if step := self.total(value):
                return Operand(value, value.requires_grad, None, step)
            kind = kind_of(owners := self.labels.owners(value))
            lost.append(kind.has_several or any(value is result for result in event.results))
            writes = None if value.is_inference() else write_count(value)
            return Operand(value, value.requires_grad, writes, owners if kind is Kind.OWN else None)

        given = named_arguments(operator.op, event.args, event.kwargs)
        arguments = {name: map_operands(operand, value) for name, value in given.items()}
        self._forget_overwritten(event)
        for place, result in enumerate(
            event.results if operator.functional and not any(lost) else ()
        ):
            self.totals[id(result)] = Step(operator.functional, arguments, result, place, terms)

    def _forget_overwritten(self, event: Event) -> None:
        """Any view of that memory is no longer what its step made."""
        if event.operator.writes:
            homes = set(map(home, event.results))
            self.totals = {i: s for i, s in self.totals.items() if home(s.result) not in homes}

    def placed(self, site: Site, operand: Tensor, axis: int) -> None:
        """A shared operand has an entry for each sample. If they differ, its place may count.

        Noise is like that too, and one trial that shows so settles it for all later batches.
        """
        if not self.cut and (operand != operand.narrow(axis, 0, 1)).any():
            self._by_place(site)

    def _by_place(self, site: Site) -> None:
        if not any(doubt.site == site and doubt.cause == BY_PLACE for doubt in self.doubts):
            self._add(Doubt(BY_PLACE, site, Place.here(self.top), each=0))

    def measured(self, site: Site, tensor: Tensor, lengths: tuple[int, ...]) -> None:
        """Python has read sizes. One may tell how many values were picked from the batch."""
        pairs = ((length, picked) for length in lengths for picked in self.picked)
        if not any(length % picked == 0 if picked else not length for length, picked in pairs):
            return
        each, owners = None, self.labels.owners(tensor)
        with suppress(Unsupported):
            counts = Cut.of(owners, tuple(tensor.shape), self.size).counts()
            is_even = len(set(counts)) == 1 and kind_of(owners) is not Kind.SHARED
            each = int(counts[0]) if is_even else None
        if not self.cut:
            self._add(Doubt(READ, site, Place.here(self.top), each=each))
