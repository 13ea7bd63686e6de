"""Compiling, and CUDA graph capture. Either wraps any method, and neither falls back to eager."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradclock import devices
from gradclock.devices import undisturbed
from gradclock.errors import Skipped, Unsupported
from gradclock.methods.base import Method, as_method
from gradclock.methods.guards import Recording, describe, refuse_hidden, refuse_objects
from gradclock.methods.problem import Call, Problem
from gradclock.methods.reasons import is_fault, why_not
from gradclock.methods.watch import Sight
from gradclock.torch_ext import batch, private
from gradclock.torch_ext.conditions import tested, with_conditions


class _Recorded(Method):
    """Keeps a recording of a method for each shape of batch, until the model or loss changes."""

    def __init__(self, problem: Problem, inner: Method) -> None:
        self.problem, self.inner, self.watch = problem, inner, problem.watch(Sight.ALL)
        self.versions: dict[Any, tuple[Call, Callable[[], bool]]] = {}

    def record(self, method: Method, inputs: Any, targets: Any) -> tuple[Call, Recording]:
        raise NotImplementedError

    def require_means(self, tensors: list[Tensor]) -> None:
        raise NotImplementedError

    def is_current(self) -> bool:
        return self.inner.is_current()

    def covers(self, inputs: Any, targets: Any) -> bool:
        return self.inner.covers(inputs, targets)

    def _make(self, inputs: Any, targets: Any) -> tuple[Call, Callable[[], bool]]:
        self.require_means(batch.tensors((inputs, targets)))
        refuse_objects((inputs, targets))
        before = self.problem.watch(Sight.ALL).start()
        refuse_hidden(before)
        copies = batch.map_tensors(
            lambda t: t if batch.is_asked_for(t) else _writable_copy(t), (inputs, targets)
        )
        try:
            with undisturbed(self.problem.model):
                version, recording = self.record(self.inner.settled(*copies), inputs, targets)
        except BaseException:
            before.undo()
            raise
        self.watch.start().excused |= {change.slot for change in recording.written}
        return version, recording.guard()

    def _held(self, inputs: Any, targets: Any) -> dict[int, Tensor]:
        """By position, the batch's leaves that the loss holds too. No copy can stand for one."""
        tensors = enumerate(batch.tensors((inputs, targets)))
        asked = {i: t for i, t in tensors if batch.is_asked_for(t)}
        known = set(map(id, self.watch.tensors)) if asked else ()
        return {i: t for i, t in asked.items() if id(t) in known}

    def _copied(self, copy: Callable[[Tensor], Tensor], inputs: Any, targets: Any) -> Any:
        held = set(map(id, self._held(inputs, targets).values()))
        return batch.map_tensors(lambda t: t if id(t) in held else copy(t), (inputs, targets))

    def _current(self, inputs: Any, targets: Any) -> Call:
        if self.watch.changed() or not (self.is_current() and self.covers(inputs, targets)):
            self.versions.clear()
            self.watch.start()
        held = self._held(inputs, targets)
        key = describe(inputs, targets), *held, *map(id, held.values())
        if key not in self.versions or not self.versions[key][1]():
            self.versions[key] = self._make(inputs, targets)
        return self.versions[key][0]

    def settled(self, inputs: Any, targets: Any) -> Method:
        return as_method(self._current(inputs, targets))

    def __call__(self, inputs: Any, targets: Any) -> Any:
        return self._current(inputs, targets)(inputs, targets)


def _lift_constants(graph: Any) -> list[Tensor]:
    """Make the weights inputs of the graph, as the compiler would freeze constants' values."""
    lifted: list[Tensor] = []
    first = next(node for node in graph.graph.nodes if node.op != "placeholder")
    marker = None
    for node in list(graph.graph.nodes):
        if node.op == "get_attr" and isinstance(value := getattr(graph, node.target), Tensor):
            place = (
                graph.graph.inserting_after(marker)
                if marker
                else graph.graph.inserting_before(first)
            )
            with place:
                marker = graph.graph.placeholder(f"lifted_{len(lifted)}")
            node.replace_all_uses_with(marker)
            graph.graph.erase_node(node)
            lifted.append(value.detach())
    graph.recompile()
    return lifted


def require_a_compiler(tensors: Iterable[Tensor]) -> None:
    if all(t.is_cpu for t in tensors) and not private.has_cpp_compiler():
        raise Skipped("No C++ compiler was found. Install g++ or clang, or set CXX.")


class Compiled(_Recorded):
    """Traces forward and backward into one graph, and compiles that with Inductor."""

    def require_means(self, tensors: list[Tensor]) -> None:
        require_a_compiler(tensors)

    def record(self, method: Method, inputs: Any, targets: Any) -> tuple[Call, Recording]:
        example, shape, recording = batch.distinct((inputs, targets)), None, Recording(self.problem)
        blanks = map(Tensor, itertools.repeat(0))

        def flat(*tensors: Tensor) -> list[Tensor]:
            nonlocal shape
            with recording:
                result = with_conditions(
                    method, *batch.replaced((inputs, targets), example, tensors)
                )
            shape = batch.map_tensors(lambda _: next(blanks), result)
            return batch.tensors(result)

        try:
            graph = private.trace(
                flat, *batch.distinct(self._copied(batch.copy_strided, inputs, targets))
            )
        except RuntimeError as error:
            if is_fault(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise Unsupported(why_not(error, self.problem.goal.baseline)) from error
        recording.judge()
        weights = _lift_constants(graph)
        with torch.no_grad():
            compiled = private.compile_graph(graph, [t.detach() for t in example] + weights)

        def run(inputs: Any, targets: Any) -> Any:
            found = compiled(*batch.distinct((inputs, targets)), *weights)
            return tested(*batch.refill(shape, found))

        return run, recording


class Captured(_Recorded):
    """Replays the call as the device's graph. Each call copies the batch in, and the result out."""

    def __init__(self, problem: Problem, inner: Method, reuse_buffers: bool = False) -> None:
        super().__init__(problem, inner)
        self.hand_over: Callable[[Tensor], Tensor] = (
            Tensor.detach if reuse_buffers else Tensor.clone
        )
        self.held = 0

    def held_bytes(self) -> int:
        return self.held

    def require_means(self, tensors: list[Tensor]) -> None:
        if len({t.device for t in tensors}) > 1 or not devices.at(tensors[0].device).captures:
            raise Unsupported("A CUDA graph needs the whole batch on one GPU. Use device=cuda.")
        devices.at(tensors[0].device).require_capturable(self.problem.model)

    def record(self, method: Method, inputs: Any, targets: Any) -> tuple[Call, Recording]:
        static = self._copied(_writable_copy, inputs, targets)
        slots = [tensor.detach() for tensor in batch.tensors(static)]
        call, recording = method.for_capture(*static), Recording(self.problem)
        replay, result, peak = devices.at(slots[0].device).capture(
            lambda: with_conditions(call, *static), recording
        )
        self.held = (self.held if self.versions else 0) + peak + sum(t.nbytes for t in slots)
        recording.judge()

        def run(inputs: Any, targets: Any) -> Any:
            for slot, tensor in zip(slots, batch.tensors((inputs, targets)), strict=True):
                slot.copy_(tensor.detach())
            replay()
            return batch.map_tensors(self.hand_over, tested(*result))

        return run, recording


def _writable_copy(tensor: Tensor) -> Tensor:
    overlaps = 0 in tensor.stride()
    return batch.as_leaf(tensor.clone(), tensor) if overlaps else batch.copy_strided(tensor)
