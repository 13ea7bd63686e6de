"""Recording each backward node: its sizes, and whether anything reads the gradients it gives."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradclock.profiler.evidence import Node, Op
from gradclock.profiler.timeline import ACCUMULATE, Timeline

_VIEW = re.compile(
    r"(Select|Slice|Transpose|Permute|View|UnsafeView|Alias|Unsqueeze|Squeeze|T|Clone)Backward\d"
)


class NodeRecorder:
    """`source(tensor)` is the index in `ops` of the operator that wrote it."""

    def __init__(
        self,
        ops: list[Op],
        source: Callable[[Tensor], int],
        is_read: Callable[[Tensor], bool],
        timeline: Timeline,
    ) -> None:
        self.ops, self.source, self.is_read, self.timeline = ops, source, is_read, timeline
        self.nodes: list[Node] = []
        self.unread: list[tuple[int, bool]] = []
        self.needed: set[int] = set()  # the ids of nodes that lead to a gradient that is read
        self.start = 0  # the running node's first operator

    def _note_needed(self) -> None:
        """A function of the user's may keep gradients of its own, as a checkpoint does."""
        waiting, users = [], dict[Any, list[Any]]()
        for node in self.timeline.fresh:
            for parent, _ in node.next_functions:
                users.setdefault(parent, []).append(node)
                if id(parent) in self.needed:
                    waiting.append(node)
            if node.name() == ACCUMULATE and not self.is_read(leaf := node.variable):
                self.unread.append((leaf.numel(), isinstance(leaf, nn.Parameter)))
            elif node.name() == ACCUMULATE or isinstance(node, BackwardCFunction):
                waiting.append(node)
        while waiting:
            if id(node := waiting.pop()) not in self.needed:
                self.needed.add(id(node))
                waiting += users.get(node, ())

    def watch(self) -> None:
        self._note_needed()
        kinds = defaultdict[Any, set[str]](set)
        for node in self.timeline.fresh:
            for parent, _ in node.next_functions:
                kinds[parent].add(node.name())
        sources: dict[Any, Any] = {}  # so that a long chain of views is walked once
        for node in self.timeline.fresh:
            site, is_needed = self.timeline.graph[node], id(node) in self.needed
            chain, source = [], node.next_functions[0][0] if node.next_functions else None
            while source is not None and source not in sources and _VIEW.fullmatch(source.name()):
                chain.append(source)
                source = source.next_functions[0][0]
            source = sources.get(source, source)
            sources.update(dict.fromkeys(chain, source))
            origin = id(source), source.name() if source else "", frozenset(kinds[source])
            blank = Node(node.name(), site, 0, 0, *origin)
            edges = [id(parent) in self.needed for parent, _ in node.next_functions]
            self.timeline.handles += [
                node.register_prehook(self._begins),
                node.register_hook(partial(self._ran, blank, edges if is_needed else None)),
            ]

    def _begins(self, taken: tuple) -> None:
        self.start = len(self.ops)

    def _ran(self, blank: Node, edges: list[bool] | None, given: tuple, taken: tuple) -> None:
        sizes = [
            sum(g.numel() for g in gs if g is not None and not g.is_sparse) for gs in (taken, given)
        ]
        self.nodes.append(blank._replace(taken=sizes[0], given=sizes[1]))
        if edges is None:
            for op in self.ops[self.start :]:
                op.unused = 1
        elif not all(edges):
            needs: dict[int, list[bool]] = {}
            for gradient, is_needed in zip(given, edges, strict=False):
                if gradient is not None and (index := self.source(gradient)) >= self.start:
                    needs.setdefault(index, []).append(is_needed)
            for index, each in needs.items():
                halves = self.ops[index].name == "convolution_backward" and not all(each[:2])
                self.ops[index].unused = 0.5 * halves if any(each) else 1
