"""The autograd graph of one forward pass, as far as it leads to trainable weights."""

from typing import Any, NamedTuple

from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.flow import PERMUTES, RESHAPES, Node, kind_of, permutation
from gradclock.methods.layerwise.rows import Rows, Shape
from gradclock.torch_ext.graphs import make_room_to_free
from gradclock.torch_ext.private import outputs_of

_VIEWS = RESHAPES | PERMUTES


class Op:
    """A node. An input is an `Edge`, or None if no weight is behind it."""

    def __init__(self, node: Node, kind: str, inputs: list[Any], name: str) -> None:
        self.node, self.kind, self.inputs, self.name = node, kind, inputs, name
        self.shapes: list[Shape] = [tuple(output.shape) for output in outputs_of(node)]
        # A view of a weight counts as one.
        self.is_weight: bool = bool(name) or (kind in _VIEWS and inputs[0][0].is_weight)
        self.claims: dict[int, list[Rows]] = {}  # where its readers have the samples, by output
        self.shared = False  # whether a reader gives the same tensor to all the samples
        self.runs = False  # whether backward must reach it


Edge = tuple[Op, int]  # with the number of its output


def shape_of(edge: Edge | None) -> Shape:
    return edge[0].shapes[edge[1]] if edge else ()


def read(loss: Tensor, weights: dict[str, Tensor]) -> list[Op]:
    """Each operator after those of its inputs."""
    names = {id(p): name for name, p in weights.items()}
    ops: dict[Node, Op] = {}
    seen, stack = {None}, list[tuple[Node, Any]]([(loss.grad_fn, None)])
    while stack:
        node, parents = stack.pop()
        if parents is None:
            if node not in seen:
                seen.add(node)
                stack.append((node, parents := node.next_functions))
                stack += [(parent, None) for parent, _ in parents if parent not in seen]
            continue
        kind = kind_of(node.__class__)
        if kind == ".CheckpointFunctionBackward":
            raise Unsupported(
                "A reentrant checkpoint hides its layers. Pass use_reentrant=False to checkpoint, "
                "or use method=loop."
            )
        inputs = [(ops[parent], n) if parent in ops else None for parent, n in parents]
        name = names.get(id(node.variable), "") if kind == "AccumulateGrad" else ""
        if name or any(inputs):
            ops[node] = Op(node, kind, inputs, name)
    make_room_to_free(len(seen))
    return list(ops.values())


class Route(NamedTuple):
    """The way from a shared input, past views and casts, to a weight or to what computes it."""

    edge: Edge
    swaps: tuple[Any, ...]  # the shapes that were transposed on the way


def route(edge: Edge) -> Route:
    swaps: tuple[Any, ...] = ()
    while (op := edge[0]).kind in _VIEWS:
        if op.kind in PERMUTES:
            [shape] = op.shapes
            axes = zip(permutation(op.node, op.kind, len(shape)), shape, strict=True)
            order = [axis for axis, length in axes if length > 1]
            if order != sorted(order):
                if len(order) > 2:
                    break
                swaps += (tuple(length for length in shape if length > 1),)
        elif op.kind == "ToCopy" and outputs_of(op.node)[0].dtype.is_complex:
            break
        edge = op.inputs[0]
    return Route(edge, swaps)
