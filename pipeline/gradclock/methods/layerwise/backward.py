"""One backward pass that stops at the taps, so that no weight's summed gradient is computed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.flow import BROADCASTS, CELLS
from gradclock.methods.layerwise.graph import Edge, Op, Route, route, shape_of
from gradclock.methods.layerwise.probe import NOTHING, backward
from gradclock.methods.layerwise.rows import Split, locate, numbered
from gradclock.methods.layerwise.rules import ParameterUse, looked_up
from gradclock.methods.layerwise.shares import Dense, FactoredGradient, gathered, summed
from gradclock.methods.layerwise.taps import Tap, Taps
from gradclock.torch_ext.private import outputs_of, run_node, saved_tensor

Incoming = Sequence[Tensor | None]
_SPREADS = BROADCASTS - {"Expand", "Repeat"} | CELLS  # their backward leaves the sum to the engine


class Pass:
    """Hands `settle` each weight's name and shares, as soon as its last use has been seen."""

    def __init__(
        self, taps: Taps, settle: Callable[[str, list[FactoredGradient]], None], eager: bool
    ) -> None:
        self.taps, self.size, self.settle, self.eager = taps, taps.size, settle, eager
        self.waiting: dict[Edge, list[FactoredGradient]] = {}
        self.later: list[tuple[Tap, Incoming]] = []

    def run(self, losses: Tensor) -> None:
        ends, passed = ([t for t in self.taps.found if t.is_last == last] for last in (True, False))
        edges = [GradientEdge(tap.op.node, number) for tap in ends for number in tap.outputs]
        hooks = [tap.op.node.register_prehook(partial(self._tapped, tap)) for tap in passed]
        try:
            again, seed = any(tap.others for tap in passed), torch.ones_like(losses)
            found: list[Any] = list(
                edges and torch.autograd.grad(losses, edges, seed, again, allow_unused=True)
            )
        finally:
            for hook in hooks:
                hook.remove()
        with torch.no_grad():
            for tap in ends:
                incoming: list[Tensor | None] = [None] * len(tap.op.shapes)
                for number in tap.outputs:
                    incoming[number] = found.pop(0)
                self._tapped(tap, incoming)
            while self.later:
                self._without_a_rule(*self.later.pop())
            for op in self.taps.derived:
                self._pull(op)
            for (op, _), shares in self.waiting.items():
                self.settle(op.name, gathered(shares))

    def _deliver(self, way: Route, share: FactoredGradient) -> None:
        for shape in way.swaps:
            share = share.swapped(*shape)
        (shares := self.waiting.setdefault(way.edge, [])).append(share)
        if way.edge[0].name and len(shares) == self.taps.uses[way.edge]:
            self.settle(way.edge[0].name, gathered(self.waiting.pop(way.edge)))

    def _tapped(self, tap: Tap, incoming: Incoming) -> None:
        if incoming[0] is not None:
            for rule, use, way in tap.ruled:
                self._deliver(way, rule(use, incoming[0]))
        if tap.others and any(g is not None for g in incoming):
            self.later.append((tap, incoming))

    def _unsummed(self, tap: Tap, incoming: Incoming) -> dict[int, FactoredGradient]:
        """From one run of an elementwise operator's backward."""
        op, rows, shares = tap.op, tap.outputs.get(0, NOTHING), dict[int, FactoredGradient]()
        if op.kind in _SPREADS and (place := locate(op.shapes[0], rows.inner, rows.number)):
            spread = run_node(op.node, incoming)
            if op.kind in CELLS:  # a bias was added to the gates
                spread[3:] = spread[:2]
            for i in tap.others:
                g, shape = spread[i], shape_of(op.inputs[i])
                is_spread = g is not None and (op.kind in CELLS or g.shape == op.shapes[0])
                own = place[0] - len(op.shapes[0]) + len(shape)
                if is_spread and (own < 0 or shape[own] == 1):
                    shares[i] = ParameterUse(
                        op.node, op.kind, i, shape, Split(*place, rows, self.size)
                    ).summed(g)
        return shares

    def _without_a_rule(self, tap: Tap, incoming: Incoming) -> None:
        """Its backward runs once for each sample, with the others' gradients at zero."""
        shares = self._unsummed(tap, incoming)
        parts: dict[int, list[Tensor]] = {i: [] for i in tap.others if i not in shares}
        numbers: list[Any] = [
            g if g is None else numbered(g.shape, tap.outputs.get(i, NOTHING), g.device)
            for i, g in enumerate(incoming)
        ]
        for sample in range(self.size if parts else 0):
            pairs = zip(incoming, numbers, strict=True)
            found = backward(
                tap.op.node, [g if g is None else g.where(n == sample, 0) for g, n in pairs]
            )
            for i, part in enumerate(found):
                if i in parts and part is not None:
                    parts[i].append(part)
        spoilt = (rows and not any(g.isfinite().all() for g in rows) for rows in parts.values())
        if self.eager and any(spoilt):  # zero times one sample's NaN is NaN for the others too
            raise Unsupported(
                f"A value that is not finite spoils every sample's part of {tap.op.kind}. Mend "
                "the data, or use method=loop."
            )
        shares |= {i: Dense(torch.stack(rows), fresh=True) for i, rows in parts.items() if rows}
        for i, share in shares.items():
            self._deliver(tap.others[i], share)

    def _pull(self, op: Op) -> None:
        """Carry each sample's gradient of a tensor made from weights alone one operator back."""
        given = {
            i: summed(gathered(shares)).reshape(self.size, *output.shape).to(output.dtype)
            for i, output in enumerate(outputs_of(op.node))
            if (shares := self.waiting.pop((op, i), None))
        }
        if not given:
            return
        if op.kind == "Embedding":
            ids, words = saved_tensor(op.node, "indices"), shape_of(op.inputs[0])[0]
            table = looked_up(op.node, ids.expand(self.size, *ids.shape), given[0], words)
            return self._deliver(route(op.inputs[0]), table)

        def alone(own: dict[int, Tensor]) -> dict[int, Tensor]:
            found = enumerate(backward(op.node, [own.get(i) for i in range(len(op.shapes))]))
            return {i: g for i, g in found if g is not None and op.inputs[i]}

        try:
            pulled = torch.vmap(alone)(given)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            rows = [alone({i: g[sample] for i, g in given.items()}) for sample in range(self.size)]
            pulled = {i: torch.stack([row[i] for row in rows]) for i in rows[0]}
        for i, g in pulled.items():
            self._deliver(route(op.inputs[i]), Dense(g))
