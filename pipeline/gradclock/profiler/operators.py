"""The pass that records each operator: its operands, its time, and where its result goes."""

import math
import re
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.profiler import roofline, values
from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import EARLIER, Op, Operand, Trace, Zeros
from gradclock.profiler.nodes import NodeRecorder
from gradclock.profiler.rounds import Rounds
from gradclock.torch_ext import batch, private
from gradclock.torch_ext.frames import HIDDEN, rank
from gradclock.torch_ext.patching import replaced
from gradclock.torch_ext.reads import READ

_ONE_VALUE = "item", "__bool__", "__float__", "__int__", "__index__"
_ALL_VALUES = "numpy", "tolist", "__dlpack__", "__reduce_ex__", "__repr__"
_NEW_VALUES = re.compile(r"aten.((new_)?empty|lift_fresh)")  # the last is how NumPy's come in
_UNPLACED = Spot(Site("", 0, ""), "")  # until the pass is over
_PASSED_THROUGH = "operators", "dispatch", "eval_frame", "_compile", "_tensor"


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
def _gives_new_values(op: Any) -> bool:
    return bool(_NEW_VALUES.match(str(op))) or torch.Tag.nondeterministic_seeded in op.tags


@cache
def _is_view(op: Any) -> bool:
    return (op.is_view or str(op) == "aten._unsafe_view.default") and not _gives_new_values(op)


def _flat(*values: Any) -> list[Any]:
    return [x for value in values for x in (value if type(value) in (list, tuple) else (value,))]


def _setting(argument: Any) -> Any:
    """What tells it from others, beside a tensor's values. A storage would print each byte."""
    if isinstance(argument, torch.UntypedStorage):
        return argument.data_ptr()
    return ... if isinstance(argument, Tensor) else argument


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
    """`is_read(leaf)` says whether anything reads that tensor's gradient."""

    def __init__(
        self,
        modules: dict[int, Site],
        default: Site,
        wait: Callable[[], None],
        is_read: Callable[[Tensor], bool],
    ) -> None:
        super().__init__(wait)
        self.ops: list[Op] = []
        self.timeline = Rounds(modules, default, self.ops)
        self.graph = NodeRecorder(self.ops, self._source, is_read, self.timeline)
        self.timeline.on_loss = self._note_loss
        self.marks: list[int] = []
        self.written: dict[int, tuple[int, int]] = {}  # storage -> its last writer, and its value
        self.weights: set[int] = set()  # storages
        self.results: dict[int, int] = {}  # value -> the first operator to give it
        self.operands: dict[int, tuple[int, object, Operand]] = {}  # the latest, by storage
        self.made_by: dict[int, int] = {}  # an autograd node's number -> its operator
        self.results_held: list[tuple[Op, Any]] = []  # the loop may read them later
        self.picks: Counter[Site] = Counter()
        self.reads: Counter[Site] = Counter()

    def _source(self, tensor: Tensor) -> int:
        return self.written.get(storage_id(tensor), (EARLIER,))[0]

    def _note_exit(self, tensor: Tensor) -> None:
        if (source := self._source(tensor)) != EARLIER:
            self.ops[source].leaves_torch = True

    def note_new(self, tree: Any) -> None:
        """These came from elsewhere, perhaps at the address of a tensor that is gone."""
        for tensor in batch.tensors(tree):
            key = storage_id(tensor)
            self.written[key] = self._source(tensor), hash((key, len(self.ops)))
            self.operands.pop(key, None)

    def _note_loss(self, loss: Tensor) -> None:
        self._note_exit(loss)
        self.graph.watch()

    def _operand(self, tensor: Tensor) -> Operand:
        key = storage_id(tensor)
        source, value = self.written.get(key, (EARLIER, key))
        if tensor.layout != torch.strided or tensor.is_nested:
            shape, held = private.stored_shape(tensor)
            kind = str(tensor.dtype), tensor.device.type
            return Operand(
                shape, (1,) * len(shape), *kind, 0, held, held * tensor.itemsize, source, value
            )
        form = tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype
        if (known := self.operands.get(key)) and known[:2] == (source, form):
            return known[2]
        _, shape, stride, dtype = form
        held = size = tensor.numel()
        if size > 1 and not tensor.is_contiguous():  # it may be expanded, or overlap itself
            sides = [(length, step) for length, step in zip(shape, stride, strict=True) if step]
            held = min(math.prod(n for n, _ in sides), 1 + sum((n - 1) * step for n, step in sides))
        is_weight = key in self.weights or isinstance(tensor, nn.Parameter)
        is_worth_a_look = size >= values.LEAST_SIZE or (is_weight and size)
        seen = self._look(tensor, source) if is_worth_a_look else (Zeros(), False)
        facts = held, held * dtype.itemsize, source, hash((value, form)), is_weight
        operand = Operand(shape, stride, str(dtype), tensor.device.type, key, *facts, *seen)
        self.operands[key] = source, form, operand
        return operand

    def _look(self, tensor: Tensor, source: int) -> tuple[Zeros, bool]:
        is_unwritten = source != EARLIER and "empty" in self.ops[source].name
        if not is_unwritten and type(tensor) in (Tensor, nn.Parameter):
            with suppress(RuntimeError):  # `take` lacks some types
                zeros, denormal = values.look(tensor.detach())
                is_blank = zeros.share > 0.99 and source == EARLIER and not tensor.any()
                return Zeros(1.0) if is_blank else zeros, denormal
        return Zeros(), False

    def _link(self, index: int) -> int | None:
        """Note the autograd node that this operator made. Returns the maker of the running one."""
        number = private.next_sequence_number() - 1
        if number >= self.timeline.first_number:
            self.made_by.setdefault(number, index)
        node = private.running_node()
        return node and self.made_by.get(private.sequence_number(node))

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        timeline = self.timeline
        timeline.paused = True
        try:
            record = Op(name, _UNPLACED, (), (), _is_view(op), forward=self._link(len(self.ops)))
            self.ops.append(record)
            self.marks.append(len(timeline.times) - 1)
            if record.is_view:
                return self._view(name, op, args, kwargs)
            if name == READ:
                self._note_exit(args[0])
                return super().handle(name, op, args, kwargs)
            return self._compute(record, op, args, kwargs)
        finally:
            timeline.paused = False

    def _view(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        result = super().handle(name, op, args, kwargs)
        if isinstance(args[0], nn.Parameter):
            self.weights.add(storage_id(args[0]))
        if name in ("select", "unbind") and args[0].dim() == 1 and _is_asked_for():
            self.picks[self.timeline.site] += 1 if name == "select" else len(result)
        return result

    def _compute(self, record: Op, op: Any, args: tuple, kwargs: dict) -> Any:
        name, flat = record.name, _flat(*args, *kwargs.values())
        record.inputs = inputs = tuple([self._operand(x) for x in flat if isinstance(x, Tensor)])
        result = super().handle(name, op, args, kwargs)
        made = _flat(*result) if type(result) is tuple else _flat(result)
        made = [
            x
            for x in (_flat(args[0]) if result is None and name[-1] == "_" else made)
            if isinstance(x, Tensor)
        ]
        settings = repr(list(map(_setting, flat)))
        self._note_writes(
            record, made, len(self.ops) if _gives_new_values(op) else (name, settings)
        )
        record.outputs = tuple([self._operand(tensor) for tensor in made])
        record.nbytes = roofline.bytes_moved(name, inputs, record.outputs)
        if (count := roofline.formula(name)) and all(x.size for x in inputs[:2]):
            named = private.named_arguments(op, args, kwargs)
            record.flops = count(inputs, record.outputs, named)
        return result

    def _note_writes(self, record: Op, made: list[Tensor], how: object) -> None:
        index, value = len(self.ops) - 1, hash((how, *[x.value for x in record.inputs]))
        if (first := self.results.setdefault(value, index)) != index:
            record.repeats = first
        given = {x.storage: x for x in record.inputs if record.name != "lift_fresh"}
        for place, tensor in enumerate(made):
            key = storage_id(tensor)
            self.written[key] = index, hash((value, place))
            if key != id(tensor):  # a sparse or lazy one has no storage
                self.results_held.append((record, weakref.ref(tensor.untyped_storage())))
            if key in given:
                record.leaves_torch |= given[key].source == EARLIER
            elif given and all(x.is_weight for x in record.inputs):  # cast, say, or normalised
                self.weights.add(key)
            else:
                self.weights.discard(key)
        record.leaves_torch |= not made or "batch_norm" in record.name  # it keeps statistics

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Values reach Python by methods that run no operator, or one that torch uses too."""

        def noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                if not self.timeline.paused:
                    self._note_exit(tensor)
                    self.reads[self.timeline.site] += name in _ONE_VALUE and _is_asked_for()
                return method(tensor, *args, **kwargs)

            return call

        with ExitStack() as stack:
            for name in (*_ONE_VALUE, *_ALL_VALUES):
                stack.enter_context(replaced(Tensor, name, noting(name, getattr(Tensor, name))))
            with self:
                yield

    def retime(self, watches: Sequence[Stopwatch]) -> None:
        """An operator's time is the median of this pass and of those that ran the same."""
        alike = [watch.seconds for watch in (self, *watches) if watch.names == self.names]
        for op, seconds in zip(self.ops, zip(*alike, strict=True), strict=True):
            op.seconds = median_low(seconds)

    def trace(self) -> Trace:
        timeline = self.timeline
        for op, storage in self.results_held:
            op.leaves_torch |= storage() is not None
        for op, mark in zip(self.ops, self.marks, strict=True):
            op.spot = timeline.spot(mark) or op.spot
        spots = {timeline.spot(mark): code for mark, code in timeline.in_python.values()}
        functions: dict[Spot, object] = {spot: code for spot, code in spots.items() if spot}
        reads = dict(self.picks | self.reads)  # a read is a pick, or a Python number, or both
        nodes, unread = self.graph.nodes, self.graph.unread
        return Trace(self.ops, nodes, timeline.loops, timeline.calls(), functions, reads, unread)
