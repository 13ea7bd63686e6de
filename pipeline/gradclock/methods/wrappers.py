"""Compiling, and CUDA graph capture. Either wraps any method, and neither falls back to eager."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradclock import torch_private
from gradclock.errors import Skipped, Unsupported
from gradclock.methods.problem import Call, Problem, Watch
from gradclock.workloads import batch
from gradclock.workloads.randomness import undisturbed


def _describe(tree: Any) -> Any:
    """Everything about a batch that a trace or a capture bakes in."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.stride(), tree.dtype, tree.device, tree.requires_grad
    return repr(batch.map_tensors(_describe, tree))


class _Specialised:
    """Keeps a version of a call for each shape of batch, until the model changes."""

    def __init__(self, problem: Problem, call: Call) -> None:
        self.problem, self.call, self.watch = problem, call, Watch(problem.model)
        self.versions: dict[Any, Call] = {}

    def specialise(self, inputs: Any, targets: Any) -> Call:
        raise NotImplementedError

    def __call__(self, inputs: Any, targets: Any) -> Any:
        if self.watch.changed():
            self.versions.clear()
        key = _describe(inputs), _describe(targets)
        version = self.versions.get(key)
        if version is None:
            with undisturbed(self.problem.model):
                version = self.versions[key] = self.specialise(inputs, targets)
        return version(inputs, targets)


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

    def specialise(self, inputs: Any, targets: Any) -> Call:
        example = batch.tensors((inputs, targets))
        if not any(t.is_cuda for t in example) and not torch_private.has_cpp_compiler():
            raise Skipped("No C++ compiler was found. Install g++ or clang, or set CXX.")
        result = self.call(inputs, targets)  # a method's self-check is not to be traced
        shape = batch.map_tensors(lambda _: example[0], result)
        del result

        def flat(*tensors: Tensor) -> list[Tensor]:
            return batch.tensors(self.call(*batch.refill((inputs, targets), tensors)))

        # Aliases, so that a tensor passed twice is traced as two inputs.
        graph = torch_private.trace(flat, *(batch.as_leaf(t, t) for t in example))
        weights = _lift_constants(graph)
        with torch.no_grad():
            compiled = torch_private.compile_graph(graph, [t.detach() for t in example] + weights)

        def run(inputs: Any, targets: Any) -> Any:
            return batch.refill(shape, compiled(*batch.tensors((inputs, targets)), *weights))

        return run


class Captured(_Specialised):
    """Replays the call as a CUDA graph. Each call copies the batch in, and the result out."""

    def __init__(self, problem: Problem, call: Call, reuse_buffers: bool = False) -> None:
        super().__init__(problem, call)
        self.reuse_buffers, self.reserved = reuse_buffers, 0

    def held_bytes(self) -> int:
        return self.reserved

    def specialise(self, inputs: Any, targets: Any) -> Call:
        devices = {tensor.device for tensor in batch.tensors((inputs, targets))}
        device = devices.pop()
        if devices or device.type != "cuda":
            raise Unsupported("A CUDA graph needs the whole batch on one GPU. Use device=cuda.")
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
            with torch.cuda.graph(graph, stream=stream):
                result = self.call(*static)
            self.reserved += torch.cuda.memory_reserved() - before + sum(t.nbytes for t in slots)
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
