"""Running a pass so that each operator hands its operands' labels on to its results."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.ownership import reads
from gradclock.methods.ownership.calls import BY_POSITION, Call
from gradclock.methods.ownership.labels import (
    Layout,
    Owners,
    apart_from,
    has_runs,
    joined,
    labelled,
    pooled,
)
from gradclock.methods.ownership.operators import Operator, described
from gradclock.methods.ownership.outcomes import UNKNOWN, Kind, Outcome, kind_of, outcome_of
from gradclock.methods.ownership.places import Site
from gradclock.methods.ownership.trace import READ, Event, Trace
from gradclock.methods.problem import Problem
from gradclock.methods.snapshot import before_write, written_by
from gradclock.methods.watch import home, takes_a_label
from gradclock.torch_ext import batch
from gradclock.torch_ext.conditions import require
from gradclock.torch_ext.private import (
    OperatorMode,
    active_modes,
    named_arguments,
    without_modes,
    without_top_mode,
    write_count,
)

Indices = list[tuple[Tensor, np.ndarray]]
_READERS = {"_local_scalar_dense", "equal", "allclose"}
_CUTS = {"slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}
_MOVED = "This batch moves its samples in another way than the recorded one. Use an eager method."
_OPERATORS: dict[int, Operator] = {}  # by id, as an operator's hash is slow
_OUTCOMES: dict[tuple[Any, ...], Outcome] = {}
_MOST_OUTCOMES = 50_000


def _is_borrowed(value: Any) -> bool:
    """Whether it is a tensor in the memory of something else, such as a NumPy array."""
    return isinstance(value, Tensor) and value.is_cpu and not value.untyped_storage().resizable()


class Tracker(OperatorMode):
    def __init__(
        self, size: int, recorded: Indices | None = None, problem: Problem | None = None
    ) -> None:
        """A recording cannot read indices. It asserts that they are those `recorded` before.

        With the `problem`, the model's state is saved before Python reads a value of the batch,
        and before one of its tensors is written.
        """
        super().__init__()
        self.problem = problem if recorded is None else None
        self.trace = Trace(size, self.problem)
        self.recorded = None if recorded is None else iter(recorded)
        self.indices: Indices = []
        self._noise: set[Any] = set()  # the memory that was filled at random
        self._from_noise: set[Any] = set()  # and all that was computed from it without a sample
        self._own: set[Any] = set()  # the model's memory, once that is needed
        self._labels, self._reads = self.trace.labels, reads.Reads()
        self._has_label, self._with_gradient = False, 0  # of the current operator's operands

    def given(self, data: Any, rows: list[Tensor]) -> Any:
        """The batch, with these tensors labelled. One that shares its memory becomes a copy."""
        if not all(map(takes_a_label, rows)):
            self.trace.doubt(UNKNOWN, Site("a sparse, nested or lazy input", "", 0, True))
        rows = [tensor for tensor in rows if takes_a_label(tensor) and tensor.numel()]
        self.trace.inputs += [(tensor, write_count(tensor)) for tensor in rows]
        return batch.replaced(data, rows, map(self._labels.with_rows, rows))

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        self.trace.top = sys._getframe()
        try:
            self._reads.report(reads.VALUES, self._read)
            self._reads.report(reads.MEMORY, self._lent)
            self._reads.report_threads(self._waited)
            self._reads.report(reads.GRAPH, self._reached_the_graph)
            self._reads.wrap_hooks(self._hooked)
            if self.trace.picked:
                self._reads.report(reads.SIZES, self._measured)
            with self:
                return function(*args)
        finally:
            self.trace.top = None
            self._reads.undo()

    def run_by_sample(self, function: Callable[..., Tensor], *args: Any) -> Tensor | None:
        """For code that is given each sample by itself. None if a row has more than its sample."""
        self.trace.cut = True
        try:
            rows = self.run(function, *args)
        finally:
            self.trace.cut = False
        return rows if self._labels.has_rows(rows) else None

    def around(self, code: Callable[..., Any], owners: Sequence[Owners]) -> Callable[..., Any]:
        """Code of the model's own that backward will call, on gradients that have these owners."""
        alive = ref(self)  # the graph holds the code, and the trace holds the graph

        def guarded(*gradients: Tensor | None) -> Any:
            if not (tracker := alive()) or tracker.trace.top:
                return code(*gradients)
            trace, known = tracker.trace, len(tracker.trace.doubts)
            forward, trace.numbers = trace.numbers, {}
            result = tracker.run(code, *map(trace.labels.copy_of, gradients, owners))
            if tracker.problem:  # a new number may hold the batch's size, so it is checked
                numbers = (repr(complex(number.value)) for *_, number in trace.counting())
                tracker.problem.cache.setdefault(("backward", *numbers), True)
            trace.numbers = forward
            places = [m.place for m in map(trace.mixing, batch.tensors(result)) if m]
            places += [doubt.place for doubt in trace.doubts[known:] if doubt.cause != UNKNOWN]
            if places:
                raise Unsupported(
                    f"In backward, the code{places[0].at} lets samples affect each other's "
                    "gradients. Make it work on each sample by itself, or use method=loop."
                )
            return result

        return guarded

    @contextmanager
    def around_nodes(self, nodes: Sequence[tuple[Any, Sequence[Owners]]]) -> Iterator[None]:
        """`around` the backward of these custom functions, each with its gradients' owners."""
        for node, owners in nodes:
            node.apply = self.around(node.apply, owners)
        try:
            yield
        finally:
            for node, _ in nodes:
                del node.apply

    def _hooked(self, tensor: Tensor, hook: Callable[..., Any]) -> Callable[..., Any]:
        owners, self.trace.has_hooks = self._labels.owners(tensor), True
        return self.around(hook, [owners]) if kind_of(owners) is Kind.OWN else hook

    def _gist(self, value: Any) -> Any:
        """What an outcome may depend on."""
        if isinstance(value, Tensor):
            label = self._labels.get(ref(value.untyped_storage()))
            if label is None:
                return value.shape
            self._has_label = True
            self._with_gradient += value.requires_grad
            return label, value.shape, value.stride(), value.storage_offset(), value.dtype
        if type(value) is float:
            self.trace.calls.append(value)
            return float
        return tuple(map(self._gist, value)) if type(value) is list else value

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        try:
            return self._follow(op, args, kwargs) if self._labels else op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):  # the model may catch it, for all samples
            if any(self._labels.get(home(tensor)) for tensor in batch.tensors(args)):
                self.trace.doubt("goes on after an operator failed", Site.here(name))
            raise

    def _follow(self, op: Any, args: tuple, kwargs: dict) -> Any:
        trace = self.trace
        operator = _OPERATORS.get(id(op)) or _OPERATORS.setdefault(id(op), described(op))
        if operator.is_view:
            result = op(*args, **kwargs)
            if operator.name in _CUTS:
                self._cut(args[0], batch.tensors(result)[0], operator.name)
            if id(args[0]) in trace.totals:
                trace.add_total(Event(operator, args, kwargs, batch.tensors(result)))
            return result
        self._has_label, self._with_gradient = False, 0
        try:
            key = [id(op), not trace.picked, *map(self._gist, args)]
            if kwargs:
                key += *kwargs, *map(self._gist, kwargs.values())
        except RuntimeError:  # a sparse or nested tensor
            self._escaped(operator, args)
            return op(*args, **kwargs)
        if trace.picked and operator.takes_a_size:  # as in `pad_sequence`, which reads sizes in C++
            sizes = (size for value in args if type(value) is list for size in value)
            if not trace.picked.isdisjoint(sizes):
                trace.doubt(READ, Site.here(operator.name, depth=3))
        if trace.picked and self._has_label and operator.name.endswith("_like"):
            trace.measured(Site.here(operator.name, depth=3), args[0], args[0].shape)
        if operator.writes and self.problem:
            self._before_writes(self.problem, written_by(args, kwargs))
        if operator.selects and self._from_noise:
            self._note_random_picks(operator, args)
        if not self._has_label:
            trace.calls.append(hash(tuple(key)))
            return self._on_shared(operator, args, kwargs)
        if operator.writes and _is_borrowed(args[0]) and not self._labels.get(home(args[0])):
            trace.doubt(READ, Site.here(operator.name, depth=3))
        before = self._kept(args) if operator.writes and trace.totals else args
        result = op(*args, **kwargs)
        results, homes = [result] if type(result) is Tensor else batch.tensors(result), []
        try:
            for t in results:
                homes.append(ref(memory := t.untyped_storage()))
                key += t.stride(), t.dtype, operator.writes and memory.nbytes()
        except RuntimeError:
            homes = []
        if not homes:
            self._escaped(operator, args)
            return result
        event = Event(operator, before, kwargs, results)
        trace.calls += hash(tuple(key)), self._with_gradient
        outcome = _OUTCOMES.get(tuple(key)) or self._work_out(key, event._replace(args=args))
        site = Site.here(operator.name, outcome.on_values, depth=3)
        for position, axis in outcome.by_place if self.recorded is None else ():
            operand = args[position]
            is_offset = not (
                outcome.on_values or operand.is_floating_point() or operand.itemsize == 1
            )
            if operand.stride(axis) and not is_offset and home(operand) not in self._noise:
                trace.placed(site, operand, axis)
        if operator.is_random and outcome.kind is Kind.SHARED:  # as `randn_like` of a sample
            self._follow_noise(event)
        trace.note(site, outcome, event, self._with_gradient)
        self._labels.update(zip(homes, outcome.labels, strict=False))
        if outcome.picked is not None:
            self._reads.report(reads.SIZES, self._measured)
        return result

    def _cut(self, whole: Tensor, part: Tensor, name: str) -> None:
        """Where samples lie end to end, what it leaves of one depends on those before that one."""
        owners = self._labels.owners(whole)
        for axis, kept in enumerate(part.shape):
            if kept == owners.shape[axis] or not owners.strides[axis]:
                continue
            has_several = kind_of(pooled(owners, [axis])).has_several
            if has_several and (self.trace.picked or has_runs(owners, axis)):
                self.trace.doubt(BY_POSITION, Site.here(name, depth=4))

    def _before_writes(self, problem: Problem, homes: list[Any]) -> None:
        for at in (at for at in homes if at not in self._labels):
            self._own = self._own or problem.current_watch().homes
            if at in self._own:
                self.trace.save_state()
                before_write(at)

    def _on_shared(self, operator: Operator, args: tuple, kwargs: dict) -> Any:
        """Run an operator whose operands come from no sample."""
        result, first = operator.op(*args, **kwargs), args[0] if args else None
        if operator.is_pointwise and isinstance(first, Tensor) and first.is_floating_point():
            self.trace.note_on_shared(Site.here(operator.name, depth=4), args)
        if operator.is_random or self._from_noise:
            self._follow_noise(Event(operator, args, kwargs, batch.tensors(result)))
        return result

    def _follow_noise(self, event: Event) -> None:
        """Noise favours no sample's place. A sum of it may still run over the batch."""
        operator, args, kwargs, results = event
        homes = list(map(home, batch.tensors(args)))
        if operator.writes and len(homes) > 1:
            self._noise.discard(homes[0])
        elif operator.writes and operator.is_random:
            self._noise.update(homes)
        if operator.is_random or not self._from_noise.isdisjoint(homes):
            self._from_noise.update(map(home, results))
            if count := operator.pooled_count(args, kwargs, results):
                self.trace.note_on_shared(Site.here(operator.name, depth=5), [count])

    def _note_random_picks(self, operator: Operator, args: tuple) -> None:
        """How much a random mask picks is another number for each sample, as with their own."""
        for mask in batch.tensors(args if operator.name == "nonzero" else args[1:]):
            is_mask = mask.dtype == torch.bool or operator.name == "nonzero"
            if is_mask and home(mask) in self._from_noise:
                self.trace.picked.add(int(mask.count_nonzero()))
                self._reads.report(reads.SIZES, self._measured)

    def _kept(self, args: tuple) -> tuple:
        """Where a total is added to a shared tensor, its step needs the value from before."""
        first, *others = args
        if not isinstance(first, Tensor) or first.requires_grad or self._labels.get(home(first)):
            return args
        return (
            (first.clone(), *others) if any(map(self.trace.total, batch.tensors(others))) else args
        )

    def _work_out(self, key: list[Any], event: Event) -> Outcome:
        operator, args, kwargs, results = event
        inputs = {n: value for n, value in kwargs.items() if not any(value is t for t in results)}
        call = Call(
            named_arguments(operator.op, args, inputs), results, self._labels.owners, self._values
        )
        written = [self._labels.get(home(t)) for t in results] if operator.writes else None
        given = {
            **{name: i for i, name in enumerate(call) if operator.writes <= i < len(args)},
            **dict.fromkeys(inputs),
        }
        outcome = outcome_of(operator, call, given, written, bool(self.trace.picked))
        if len(_OUTCOMES) > _MOST_OUTCOMES:
            _OUTCOMES.clear()
        if not call.took_values:
            _OUTCOMES[tuple(key)] = outcome
        return outcome

    def _values(self, index: Tensor) -> np.ndarray:
        self.trace.is_steered |= kind_of(self._labels.owners(index)) is not Kind.SHARED
        if self.recorded is None:
            copy = index.detach().clone()
            self.indices.append((copy, copy.numpy(force=True)))
            return self.indices[-1][1]
        earlier, values = next(self.recorded, (None, np.empty(0)))
        if earlier is None or earlier.shape != index.shape:
            raise Unsupported(_MOVED)
        require((index == earlier).all(), _MOVED)
        return values

    def _escaped(self, operator: Operator, args: tuple) -> None:
        """The operator gave its result to Python, or to a tensor that takes no label."""
        for tensor in batch.tensors(args):
            if kind_of(self._labels.owners(tensor)) is not Kind.SHARED:
                is_read = operator.name in _READERS
                site = Site.here(operator.name, depth=4)
                self.trace.doubt(READ if is_read else UNKNOWN, site, tensor if is_read else None)

    def _read(self, tensor: Tensor, _: Any) -> None:
        if kind_of(self._labels.owners(tensor)) is not Kind.SHARED:
            with without_modes():
                self.trace.doubt(READ, Site.here("read"), tensor)

    def _lent(self, tensor: Tensor, array: Any) -> None:
        """NumPy may read it, or write it."""
        self._read(tensor, array)
        if self.problem:
            with without_modes():
                self._before_writes(self.problem, [home(tensor)])

    def _reached_the_graph(self, *_: Any) -> None:
        """A hook on one of its nodes could not be followed."""
        self.trace.has_hooks = True
        self.trace.doubt("reads a tensor's grad_fn", Site.here("grad_fn"))

    def _waited(self) -> None:
        self.trace.doubt(UNKNOWN, Site.here("another thread"))

    def _measured(self, tensor: Tensor, value: Any) -> None:
        lengths = (value,) if isinstance(value, int) else tensor.shape
        self.trace.measured(Site.here("size"), tensor, lengths)


@contextmanager
def row_by_row(axis: int, *operands: Tensor) -> Iterator[list[Tensor]]:
    """For our own loops, whose many operators keep the entries of this axis apart.

    They run untracked. Put the results, which have the operands' rank, in the list.
    """
    results: list[Tensor] = []
    tracker = next((mode for mode in active_modes()[-1:] if isinstance(mode, Tracker)), None)
    if tracker is None:
        yield results
        return
    labels = tracker.trace.labels
    owners = joined(*(apart_from(labels.owners(tensor), axis) for tensor in operands))
    if kind_of(owners).has_several:
        yield results
        return
    with without_top_mode():
        yield results
    labels.update({home(tensor): labelled(owners, Layout.of(tensor)) for tensor in results})
