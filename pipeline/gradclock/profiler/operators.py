"""The pass that records each operator: its operands, its time, and where its result goes."""

import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.profiler import roofline, values
from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import EARLIER, Op, Operand, Trace, Zeros
from gradclock.profiler.flow import unseen
from gradclock.profiler.flow.values import Flow, Write, form_of
from gradclock.profiler.nodes import NodeRecorder
from gradclock.profiler.rounds import Rounds
from gradclock.runner.loops.steps import Backward
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import HIDDEN, calling_line, rank
from gradclock.torch_ext.reads import READ

_ALWAYS_LOOKED_AT, _LOOKS = 1 << 16, 32  # elements, and tensors
_UNPLACED = Spot(Site("", 0, ""), "")  # until the pass is over
_PASSED_THROUGH = "operators", "unseen", "dispatch", "eval_frame", "_compile", "_tensor"


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views, on a device that gives out addresses."""
    try:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize or id(tensor)
    except RuntimeError:
        return id(tensor)


@cache
def _only_passes_on(file: str) -> bool:
    return rank(file) == HIDDEN and Path(file).stem in _PASSED_THROUGH


def _is_asked_for() -> bool:
    """Whether the running operator comes straight from code that is not torch's."""
    frame: Any = sys._getframe(1)
    while _only_passes_on(frame.f_code.co_filename):
        frame = frame.f_back
    return rank(frame.f_code.co_filename) != HIDDEN


@cache
def is_view(op: Any) -> bool:
    """`lift_fresh` passes for one, and is how Python's and NumPy's values come in."""
    return (op.is_view or str(op) == "aten._unsafe_view.default") and "lift_fresh" not in str(op)


def _flat(*values: Any) -> list[Any]:
    return [x for value in values for x in (value if type(value) in (list, tuple) else (value,))]


def tensors_in(*values: Any) -> list[Tensor]:
    return [x for x in _flat(*values) if isinstance(x, Tensor)]


def _look(tensor: Tensor) -> tuple[Zeros, bool]:
    if type(tensor) in (Tensor, nn.Parameter):
        with suppress(RuntimeError):  # `take` lacks some types
            zeros, denormal = values.look(tensor.detach())
            is_blank = zeros.share > 0.99 and not tensor.any()
            return Zeros(1.0, is_blank=True) if is_blank else zeros, denormal
    return Zeros(), False


class Stopwatch(private.OperatorMode):
    def __init__(self, wait: Callable[[], None]) -> None:
        super().__init__()
        self.wait = wait
        self.names: list[str] = []
        self.seconds: list[float] = []

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        self.wait()
        start = time.perf_counter()
        result = op(*args, **kwargs)
        self.wait()
        self.seconds.append(time.perf_counter() - start)
        self.names.append(name)
        return result


class Recorder(Stopwatch):
    """One step. `rounds` makes its timeline, from the list of its operators."""

    def __init__(
        self, rounds: Callable[[list[Op]], Rounds], wait: Callable[[], None], flow: Flow
    ) -> None:
        super().__init__(wait)
        self.ops, self.flow, self.thread = list[Op](), flow, threading.get_ident()
        self.timeline = rounds(self.ops)
        self.graph = NodeRecorder(self.timeline, flow)
        self.timeline.on_loss = self._note_loss
        self.describes = True  # the operands. Otherwise it only follows their values.
        self.marks: list[int] = []
        self.looks: dict[object, tuple[int, tuple[Zeros, bool]]] = {}  # how many, and the latest
        self.operands: dict[int, Operand] = {}  # by value
        self.made_by: dict[int, int] = {}  # an autograd node's number -> its operator
        self.losses: set[Write] = set()
        self.backwards: list[Site] = []
        self.summed: set[int] = set()  # the passes that only add to the gradients of the last
        self.is_summing = False
        self.picks: Counter[Site] = Counter()
        self.reads: Counter[Site] = Counter()

    def _note_exit(self, tensor: Tensor) -> None:
        if not self.timeline.paused:
            with self.timeline.pause():
                self.flow.leaves(tensor)

    def note_unseen_reader(self) -> None:
        if threading.get_ident() == self.thread and not self.timeline.paused:
            with self.timeline.pause():
                self.flow.all_may_leave()

    def note_gradient_read(self, gradient: Tensor) -> None:
        self.is_summing = False
        self._note_exit(gradient)

    def note_backward(self, backward: Backward) -> None:
        self.backwards.append(self.timeline.site)
        if self.is_summing and not backward.is_aimed:
            self.summed.add(len(self.backwards))
        self.is_summing = not backward.is_aimed

    def _note_loss(self, loss: Tensor) -> None:
        self._note_exit(loss)
        with self.timeline.pause():
            self.losses.add(self.flow.current(loss))
        self.graph.watch()

    def _operand(self, tensor: Tensor) -> Operand:
        write, form = self.flow.current(tensor), form_of(tensor)
        source, value, key = self.flow.source(write), hash((write.value, form)), storage_id(tensor)
        if tensor.layout != torch.strided or tensor.is_nested:
            shape, held = private.stored_shape(tensor)
            kind = str(tensor.dtype), tensor.device.type
            return Operand(
                shape, (1,) * len(shape), *kind, 0, held, held * tensor.itemsize, source, value
            )
        if known := self.operands.get(value):
            return known._replace(storage=key, source=source)
        _, shape, stride, dtype = form
        held = size = tensor.numel()
        if size > 1 and not tensor.is_contiguous():  # it may be expanded, or overlap itself
            sides = [(length, step) for length, step in zip(shape, stride, strict=True) if step]
            held = min(math.prod(n for n, _ in sides), 1 + sum((n - 1) * step for n, step in sides))
        is_worth_a_look = size >= values.LEAST_SIZE or (write.is_weight and size)
        seen = Zeros(), False
        if is_worth_a_look and not write.is_blank:
            seen = self._look(tensor, source)
        facts = held, held * dtype.itemsize, source, value, write.is_weight
        operand = Operand(shape, stride, str(dtype), tensor.device.type, key, *facts, *seen)
        self.operands[value] = operand
        return operand

    def _look(self, tensor: Tensor, source: int) -> tuple[Zeros, bool]:
        """Where a line makes small ones of a kind again and again, only at some."""
        if source == EARLIER or tensor.numel() > _ALWAYS_LOOKED_AT:
            return _look(tensor)
        kind = self.timeline.site, self.timeline.node, self.ops[source].name, tensor.shape
        count, seen = self.looks.get(kind, (0, (Zeros(), False)))
        if count < _LOOKS or not count % _LOOKS:
            seen = _look(tensor)
        self.looks[kind] = count + 1, seen
        return seen

    def _link(self, record: Op) -> None:
        """Note the autograd node that this operator made, and the one for which it runs."""
        number, index = private.next_sequence_number() - 1, len(self.ops)
        record.records, record.walk = torch.is_grad_enabled(), len(self.backwards)
        if number >= self.timeline.first_number and self.made_by.setdefault(number, index) == index:
            record.node = number
        if node := private.running_node():
            record.runs = private.sequence_number(node)
            record.forward = self.made_by.get(record.runs)

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        timeline, tracer = self.timeline, sys.gettrace()
        sys.settrace(None)  # it would triple the cost of all that follows
        timeline.paused = True
        try:
            self._link(record := Op(name, _UNPLACED, (), (), is_view(op)))
            self.ops.append(record)
            self.marks.append(len(timeline.times) - 1)
            if record.is_view:
                return self._view(name, op, args, kwargs)
            if name == READ:
                self.flow.leaves(args[0])
                return super().handle(name, op, args, kwargs)
            return self._compute(record, op, args, kwargs)
        finally:
            timeline.paused = False
            sys.settrace(tracer)

    def _view(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        result = super().handle(name, op, args, kwargs)
        self.flow.viewed(args[0], tensors_in(result))
        if name in ("select", "unbind") and args[0].dim() == 1 and _is_asked_for():
            self.picks[self.timeline.site] += 1 if name == "select" else len(result)
        return result

    def _compute(self, record: Op, op: Any, args: tuple, kwargs: dict) -> Any:
        name, flat = record.name, _flat(*args, *kwargs.values())
        named = private.named_arguments(op, args, kwargs)
        if self.describes:
            record.inputs = tuple([self._operand(x) for x in flat if isinstance(x, Tensor)])
        act = self.flow.begin(record, len(self.ops) - 1, op, flat, named)
        result = super().handle(name, op, args, kwargs)
        changed = private.written_arguments(op) if named.get("training", True) else ()
        written = tensors_in(*[named.get(argument) for argument in changed])
        if "c10d" in op.namespace:  # their schemas do not say what they write
            record.collective, written = calling_line(), tensors_in(*_flat(*flat))
        made = tensors_in(*result) if type(result) is tuple else tensors_in(result)
        self.flow.end(act, written, made)
        if not self.describes:
            return result
        inputs, made = (
            record.inputs,
            tensors_in(args[0]) if result is None and name[-1] == "_" else made,
        )
        record.outputs = tuple([self._operand(tensor) for tensor in made])
        record.nbytes = roofline.bytes_moved(name, inputs, record.outputs)
        if (count := roofline.formula(name)) and all(x.size for x in inputs[:2]):
            record.flops = count(inputs, record.outputs, named)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        def note(name: str, tensor: Tensor) -> None:
            if not self.timeline.paused:
                self._note_exit(tensor)
                self.reads[self.timeline.site] += name in unseen.ONE_VALUE and _is_asked_for()

        with unseen.python_reads(note), self:
            yield

    def retime(self, watches: Sequence[Stopwatch]) -> None:
        """An operator's time is the median of this pass and of those that ran the same."""
        alike = [watch.seconds for watch in (self, *watches) if watch.names == self.names]
        for op, seconds in zip(self.ops, zip(*alike, strict=True), strict=True):
            op.seconds = median_low(seconds)

    def place_operators(self) -> None:
        """Once the step is over, which settles its phases."""
        for op, mark in zip(self.ops, self.marks, strict=True):
            op.spot = self.timeline.spot(mark) or op.spot

    def trace(self) -> Trace:
        timeline = self.timeline
        spots = {timeline.spot(mark): code for mark, code in timeline.in_python.values()}
        return Trace(
            self.ops,
            self.graph.nodes,
            timeline.loops,
            timeline.calls(),
            functions={spot: code for spot, code in spots.items() if spot},
            reads=dict(self.picks | self.reads),  # a read is a pick, or a Python number, or both
            backwards=self.backwards,
            summed=len(self.summed),
            callees=timeline.callees,
            spans=timeline.spans,
        )
