"""Reading an exported model: TorchScript, a program of `torch.export`, or ONNX."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_SHOWN = 8  # elements of a constant, such as a shape


class Graph(NamedTuple):
    tensors: Mapping[str, Any]
    operators: list[str]  # in order, each as a call with its constant arguments


def _text(value: Any) -> str:
    """Of a constant. A float is rounded, as training may have computed it."""
    if isinstance(value, Tensor):
        return _text(value.tolist()) if value.numel() == 1 else "_"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return f"{value:.3g}"
    return str(value) if isinstance(value, int | str | bytes | torch.dtype | None) else "_"


def _call(name: str, arguments: Iterable[Any]) -> str:
    """An operator in place gives the same result."""
    name = re.sub(r"(?<!_)_(?=\.|$)", "", name)
    return f"{name}({', '.join(map(_text, arguments))})"


def _script_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _script_nodes(inner)


def of_script(module: torch.jit.ScriptModule) -> Graph:
    """A frozen one has its weights as constants. One that was not traced reads its attributes."""
    tensors, operators = module.state_dict(), list[str]()
    if not (graph := getattr(module, "inlined_graph", None)):  # it has no `forward`
        return Graph(tensors, operators)
    known: dict[int, Any] = {next(graph.inputs()).unique(): module}  # by each value's number
    for node in _script_nodes(graph):
        given = [known.get(each.unique(), "_") for each in node.inputs()]
        if node.kind() == "prim::Constant":
            known[node.output().unique()] = value = node.output().toIValue()
            if isinstance(value, Tensor):
                tensors[f"constants.{len(tensors)}"] = value
        elif node.kind() == "prim::GetAttr":
            value = getattr(given[0], node.s("name"), "_")
            known[node.output().unique()] = "_" if isinstance(value, Tensor) else value
        else:
            operators.append(_call(node.kind(), given))
    return Graph(tensors, operators)


def load_program(file: Path) -> Graph:
    with file.open("rb") as stream:
        program = torch.export.load(stream)
    inputs = program.graph_signature.user_inputs
    limits = program.range_constraints.values()
    operators = [_call("size", [str(each.lower), str(each.upper)]) for each in limits]
    for node in program.graph.nodes:
        if node.name in inputs:
            shape = getattr(node.meta.get("val"), "shape", ())
            operators.append(_call("input", shape))
        elif node.op != "placeholder":
            operators.append(_call(str(node.target), [*node.args, *node.kwargs.values()]))
    return Graph({**program.state_dict, **program.constants}, operators)


def load_onnx(file: Path) -> Graph:
    import onnx

    graph = onnx.load(file, format="protobuf").graph
    stored = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
    arrays = {name: onnx.numpy_helper.to_array(each) for name, each in stored.items()}
    small = {
        name: array.tolist()
        for name, array in arrays.items()
        if array.dtype.kind != "f" and array.size <= _MOST_SHOWN
    }
    operators = []
    for node in graph.node:
        given = [small.get(name, "_") for name in node.input]
        settings = map(onnx.helper.get_attribute_value, node.attribute)
        operators.append(_call(node.op_type, [*given, *settings]))
    for each in (*graph.input, *graph.output):
        sizes = [size.dim_value or "_" for size in each.type.tensor_type.shape.dim]
        name = each.name if each.name.isidentifier() else "_"  # or the exporter made it up
        operators.append(f"{name}{_text(sizes)}")
    return Graph(arrays, operators)
