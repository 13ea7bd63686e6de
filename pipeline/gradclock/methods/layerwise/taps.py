"""Following the samples from their losses back to the weights.

Near the losses, each element of a gradient belongs to one sample. Near the weights, it is a sum
over the samples. The operators at which the first turns into the second are the taps.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.flow import OWN_FUNCTIONS, RESHAPES, Node, flow
from gradclock.methods.layerwise.graph import Edge, Op, Route, route, shape_of
from gradclock.methods.layerwise.probe import NOTHING
from gradclock.methods.layerwise.rows import Rows, Split, locate, merged
from gradclock.methods.layerwise.rules import ParameterUse, Rule, reads_table, rule_for
from gradclock.torch_ext.private import outputs_of

Prober = Callable[[Node, dict[int, Rows]], list[Rows | None]]


class Tap(NamedTuple):
    op: Op
    outputs: dict[int, Rows]
    ruled: list[tuple[Rule, ParameterUse, Route]]
    others: dict[int, Route]  # by input, where no rule fits

    @property
    def is_last(self) -> bool:
        """Whether backward has no reason to go on through it."""
        return not any(edge and edge[0].runs for edge in self.op.inputs)


def _mixed(op: Op) -> Unsupported:
    return Unsupported(
        f"The result of {op.kind.lstrip('.')} belongs to one sample in one place, and to others in "
        "another. Use method=loop."
    )


class Taps:
    """`derived` makes shared tensors from weights. It and `found` start at the losses."""

    def __init__(self, ops: list[Op], output: int, size: int, prober: Prober) -> None:
        self.size, self.prober = size, prober
        self.found: list[Tap] = []
        self.custom: list[tuple[Op, dict[int, Rows]]] = []  # functions that the model defines
        self.derived: list[Op] = []
        self.uses: Counter[Edge] = Counter()
        ops[-1].claims[output] = [Rows(1, size)]
        for op in reversed(ops):
            if op.shared and op.claims:
                raise _mixed(op)
            if op.claims:
                self._follow(op, {i: self._agreed(op, i, c) for i, c in op.claims.items()})
            elif op.shared and not op.name:
                self.derived.append(op)
                for edge in filter(None, op.inputs):
                    self._share(edge)
        for op in ops:
            for edge in op.inputs:
                if edge and edge[0].runs:
                    op.runs = True

    def _share(self, edge: Edge) -> Route:
        way = route(edge)
        way.edge[0].shared = True
        self.uses[way.edge] += 1
        return way

    def _agreed(self, op: Op, output: int, claims: list[Rows]) -> Rows:
        if claims[0].owners is None and claims.count(claims[0]) == len(claims):
            return claims[0]
        if (rows := merged(op.shapes[output], claims, self.size)) is None:
            raise _mixed(op)
        return rows

    def _flows(self, op: Op, outputs: dict[int, Rows]) -> tuple[list[Any], bool]:
        """Where each output's samples lie in the inputs, and whether a rule can rely on that."""
        shapes = [shape_of(edge) for edge in op.inputs]
        flows = [flow(op.node, op.kind, op.shapes[i], rows, shapes) for i, rows in outputs.items()]
        if None not in flows:
            return flows, True
        if not all(edge is None or edge[0].is_weight for edge in op.inputs):
            return [self.prober(op.node, outputs)], False
        place = 0 in outputs and locate(op.shapes[0], *outputs[0][:2])
        return [[None] * len(shapes)], bool(place and reads_table(op.node, op.kind, place[0]))

    def _follow(self, op: Op, outputs: dict[int, Rows]) -> None:
        if op.kind in RESHAPES and not op.is_weight:
            parent, number = op.inputs[0]
            return parent.claims.setdefault(number, []).append(outputs[0])
        if op.kind[0] == "." and op.kind not in OWN_FUNCTIONS:
            self.custom.append((op, outputs))
        (flows, known), tap = self._flows(op, outputs), None
        for i, edge in enumerate(op.inputs):
            if edge is None or flows[0][i] is NOTHING or 0 in (shape := shape_of(edge)):
                continue
            if flows[0][i] is not None and not edge[0].is_weight:
                edge[0].claims.setdefault(edge[1], []).extend([found[i] for found in flows])
                continue
            if tap is None:
                self.found.append(tap := Tap(op, outputs, [], {}))
                op.runs = True
            is_real = not outputs_of(op.node)[0].dtype.is_complex
            place = (
                known and is_real and flows[0][i] is None and locate(op.shapes[0], *outputs[0][:2])
            )
            at = place and ParameterUse(
                op.node, op.kind, i, shape, Split(*place, outputs[0], self.size)
            )
            if at and (rule := rule_for(at, op.shapes[0])):
                tap.ruled.append((rule, at, self._share(edge)))
            else:
                tap.others[i] = self._share(edge)
