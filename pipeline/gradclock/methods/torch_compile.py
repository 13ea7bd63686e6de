"""`torch.compile(model)` as a user would type it, and then `backward`. The loss stays eager."""

from dataclasses import replace
from typing import Any

import torch

from gradclock.errors import counted
from gradclock.methods.base import Method
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.reverse import Backward
from gradclock.methods.wrappers import require_a_compiler
from gradclock.torch_ext import batch, private
from gradclock.torch_ext.frames import rank, shown
from gradclock.torch_ext.randomness import ConstantDraws

_MOST_NAMED = 8


class _BetweenGraphs(private.BesideCompiler, ConstantDraws):
    pass


def _without_randomness(graph: Any, examples: list[Any]) -> Any:
    """Inductor draws numbers of its own, so for a check the draws become constants before it."""

    def quietly(*given: Any) -> Any:
        with ConstantDraws():
            return graph(*given)

    return private.compile_graph(private.trace(quietly, *examples), examples)


class TorchCompile(Method):
    def __init__(self, problem: Problem) -> None:
        require_a_compiler(problem.model.parameters())
        self.problem = problem
        if not problem.dynamic:  # a worker's cases share one cache, where each user has their own
            private.make_room_to_compile()
        self.plain = self._compiled(dynamic=None if problem.dynamic else False)
        self.quiet = self._compiled(dynamic=False, backend=_without_randomness)

    def _compiled(self, **options: Any) -> Backward:
        model: Any = torch.compile(self.problem.model, **options)
        backward = Backward(self.problem)
        backward.problem = replace(self.problem, work=replace(self.problem.work, model=model))
        return backward

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        if not ConstantDraws.is_active():
            return self.plain(inputs, targets)
        with private.without_modes(), _BetweenGraphs():  # or nothing would be compiled
            return self.quiet(inputs, targets)

    def notes(self) -> list[str]:
        graphs = []

        def count(graph: Any, examples: Any) -> Any:
            graphs.append(graph)
            return graph.forward

        with self.problem.restored(), private.graph_breaks() as breaks:
            self._compiled(backend=count)(*batch.cloned(self.problem.data))
        places: dict[str, str] = {}
        for stack, reason in breaks:
            file, line = max(reversed(stack), key=lambda frame: rank(frame[0]))
            places.setdefault(f"{shown(file)}:{line}", reason)
        made = f"It compiled {counted(len(graphs), 'graph')}"
        if not places:
            return [f"{made}, with no graph break."]
        named = [f"{place} ({reason})" for place, reason in places.items()]
        more = [f"{len(named) - _MOST_NAMED} more"] if len(named) > _MOST_NAMED else []
        listed = "; ".join(named[:_MOST_NAMED] + more)
        return [f"{made}, with {counted(len(named), 'graph break')}: {listed}."]
