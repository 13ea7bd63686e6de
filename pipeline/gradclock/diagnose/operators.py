"""The pass that records each operator's operands, and each backward node's sizes."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradclock.diagnose.evidence import Node, Op, Operand, Site
from gradclock.diagnose.timeline import Timeline
from gradclock.torch_private import OperatorMode
from gradclock.workloads import batch

_VIEW = re.compile(
    r"(Select|Slice|Transpose|Permute|View|UnsafeView|Alias|Unsqueeze|Squeeze|T|Clone)Backward\d"
)


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views, on a device that gives out addresses."""
    with suppress(RuntimeError):
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize
    return id(tensor)


def _operand(tensor: Tensor) -> Operand:
    dense = tensor.layout == torch.strided
    stride = tensor.stride() if dense else (1,) * tensor.dim()
    dtype, device = str(tensor.dtype), tensor.device.type
    return Operand(tuple(tensor.shape), stride, dtype, device, storage_id(tensor) if dense else 0)


def _has_denormals(tensor: Tensor) -> bool:
    """Whether 1% of a sample of the elements are too small for the processor's fast path."""
    plain = tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() >= 1024
    if not plain or tensor.dtype not in (torch.float32, torch.float64):
        return False
    span = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    span = min(span, tensor.numel())
    step = span // 256 | 1
    sample = tensor.detach().as_strided((span // step,), (step,)).abs()
    return int(((sample > 0) & (sample < torch.finfo(tensor.dtype).tiny)).sum()) > len(sample) / 100


class Recorder(OperatorMode):
    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self.timeline = timeline
        self.ops: list[Op] = []
        self.nodes: list[Node] = []
        timeline.on_graph = self._watch

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        result = op(*args, **kwargs)
        given, made = batch.tensors(args), batch.tensors(result)
        inputs = given if len(given) <= 4 else given[:3] + given[-1:]
        denormal = (
            not op.is_view and "empty" not in name and any(map(_has_denormals, inputs + made[:1]))
        )
        output = _operand(made[0]) if made else None
        where = self.timeline.site, self.timeline.in_backward
        if self.timeline.phases[-1:] != ["backward"]:  # the optimizer is not the model's doing
            self.ops.append(Op(name, *where, tuple(map(_operand, inputs)), output, denormal))
        return result

    def _watch(self, graph: dict[Any, Site]) -> None:
        sources: dict[Any, Any] = {}  # so that a long chain of views is walked once
        for node, site in graph.items():
            chain, source = [], node.next_functions[0][0] if node.next_functions else None
            while source is not None and source not in sources and _VIEW.fullmatch(source.name()):
                chain.append(source)
                source = source.next_functions[0][0]
            source = sources.get(source, source)
            sources.update(dict.fromkeys(chain, source))
            blank = Node(node.name(), site, 0, 0, id(source), source.name() if source else "")
            self.timeline.handles.append(node.register_hook(partial(self._ran, blank)))

    def _ran(self, blank: Node, given: tuple, taken: tuple) -> None:
        sizes = [
            sum(g.numel() for g in gs if g is not None and not g.is_sparse) for gs in (taken, given)
        ]
        self.nodes.append(blank._replace(taken=sizes[0], given=sizes[1]))
