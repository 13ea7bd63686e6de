"""Compiling, and CUDA graph capture. Either wraps any method, and neither falls back to eager."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradclock import torch_private
from gradclock.errors import Skipped, Unsupported
from gradclock.methods.baking import Recording, refuse_objects
from gradclock.methods.problem import Call, Problem
from gradclock.workloads import batch
from gradclock.workloads.randomness import undisturbed


def _facts(t: Tensor) -> Any:
    return t.shape, t.stride(), t.dtype, t.device, t.requires_grad


def _describe(inputs: Any, targets: Any) -> Any:
    """Everything about a batch that a trace or a capture bakes in."""
    if isinstance(inputs, Tensor) and isinstance(targets, Tensor):
        return _facts(inputs), _facts(targets), inputs is targets
    numbers = itertools.count()  # a tensor that is there twice shows its number twice
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(batch.map_tensors(lambda t: (next(numbers), _facts(t)), (inputs, targets)))


class _Specialised:
    """Keeps a version of a call for each shape of batch, until the model or the loss changes."""

    def __init__(self, problem: Problem, call: Call) -> None:
        self.problem, self.call, self.watch = problem, call, problem.watch()
        self.versions: dict[Any, tuple[Call, Callable[[], bool]]] = {}
        self.is_pinned = False

    @property
    def proved(self) -> bool:
        return getattr(self.call, "proved", True)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        self.is_pinned = True
        try:
            yield
        finally:
            self.is_pinned = False

    def specialise(self, inputs: Any, targets: Any, recording: Recording) -> Call:
        raise NotImplementedError

    def require_means(self, tensors: list[Tensor]) -> None:
        raise NotImplementedError

    def _record(self, inputs: Any, targets: Any) -> tuple[Call, Callable[[], bool]]:
        self.require_means(batch.tensors((inputs, targets)))
        refuse_objects((inputs, targets))
        before = self.problem.watch().start()
        try:
            with undisturbed(self.problem.model):
                self.call(*batch.cloned((inputs, targets)))  # its self-check is not to be recorded
                recording = Recording(self.problem)
                with getattr(self.call, "pinned", nullcontext)():
                    version = self.specialise(inputs, targets, recording)
        except BaseException:
            before.undo()
            raise
        self.watch.start().excused |= {change.slot for change in recording.written}
        proved, holds = self.proved, recording.guard()
        return version, holds if proved else lambda: False

    def __call__(self, inputs: Any, targets: Any) -> Any:
        key = _describe(inputs, targets)
        if not self.is_pinned:
            if self.watch.changed() or getattr(self.call, "was_blind", bool)():
                self.versions.clear()
            if key not in self.versions or not self.versions[key][1]():
                self.versions[key] = self._record(inputs, targets)
        return self.versions[key][0](inputs, targets)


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


class Compiled(_Specialised):
    """Traces forward and backward into one graph, and compiles that with Inductor."""

    def require_means(self, tensors: list[Tensor]) -> None:
        if not any(t.is_cuda for t in tensors) and not torch_private.has_cpp_compiler():
            raise Skipped("No C++ compiler was found. Install g++ or clang, or set CXX.")

    def specialise(self, inputs: Any, targets: Any, recording: Recording) -> Call:
        example, shape = batch.distinct((inputs, targets)), None

        blanks = map(Tensor, itertools.repeat(0))

        def flat(*tensors: Tensor) -> list[Tensor]:
            nonlocal shape
            with recording:
                result = self.call(*batch.replaced((inputs, targets), example, tensors))
            shape = batch.map_tensors(lambda _: next(blanks), result)
            return batch.tensors(result)

        graph = torch_private.trace(flat, *(batch.copy_strided(t) for t in example))
        recording.judge()
        weights = _lift_constants(graph)
        with torch.no_grad():
            compiled = torch_private.compile_graph(graph, [t.detach() for t in example] + weights)

        def run(inputs: Any, targets: Any) -> Any:
            return batch.refill(shape, compiled(*batch.distinct((inputs, targets)), *weights))

        return run


class Captured(_Specialised):
    """Replays the call as a CUDA graph. Each call copies the batch in, and the result out."""

    def __init__(self, problem: Problem, call: Call, reuse_buffers: bool = False) -> None:
        super().__init__(problem, call)
        self.reuse_buffers, self.reserved = reuse_buffers, 0

    def held_bytes(self) -> int:
        return self.reserved

    def require_means(self, tensors: list[Tensor]) -> None:
        if len({tensor.device for tensor in tensors}) > 1 or not tensors[0].is_cuda:
            raise Unsupported("A CUDA graph needs the whole batch on one GPU. Use device=cuda.")

    def specialise(self, inputs: Any, targets: Any, recording: Recording) -> Call:
        device = batch.tensors((inputs, targets))[0].device
        static = batch.map_tensors(_writable_copy, (inputs, targets))
        slots = [tensor.detach() for tensor in batch.tensors(static)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries must set themselves up before the capture
                for _ in range(3):
                    self.call(*static)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            before = torch.cuda.memory_reserved()
            with torch.cuda.graph(graph, stream=stream), recording:
                result = self.call(*static)
            self.reserved += torch.cuda.memory_reserved() - before + sum(t.nbytes for t in slots)
        recording.judge()
        hand_over: Callable[[Tensor], Tensor] = (
            Tensor.detach if self.reuse_buffers else Tensor.clone
        )

        def run(inputs: Any, targets: Any) -> Any:
            for slot, tensor in zip(slots, batch.tensors((inputs, targets)), strict=True):
                slot.copy_(tensor.detach())
            graph.replay()
            return batch.map_tensors(hand_over, result)

        return run


def _writable_copy(tensor: Tensor) -> Tensor:
    overlaps = 0 in tensor.stride()
    return batch.as_leaf(tensor.clone(), tensor) if overlaps else batch.copy_strided(tensor)
