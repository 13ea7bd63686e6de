"""One forward and one backward pass, in which the summed weight gradients are never computed.

Each layer runs on detached weights. So any gradient that reaches a real parameter proves a use
outside its module, and that is tested on every call.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradclock import torch_private
from gradclock.errors import Unsupported
from gradclock.methods.base import Method
from gradclock.methods.layerwise import sinks
from gradclock.methods.layerwise.chain import Chain, is_chain
from gradclock.methods.layerwise.fallback import Fallback, not_batch_first
from gradclock.methods.layerwise.losses import SummedLoss
from gradclock.methods.layerwise.pool import Pool
from gradclock.methods.layerwise.rules import RULES, Rule
from gradclock.methods.problem import Call, Problem
from gradclock.workloads import batch
from gradclock.workloads.fixes import to_channels_last


def _units(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, Rule | None]]:
    """The outermost modules that hold trainable parameters themselves, each with its rule."""
    holders = [m for m in module.children() if isinstance(m, nn.ParameterList | nn.ParameterDict)]
    own = [p for m in (module, *holders) for p in m.parameters(recurse=False)]
    if any(p.requires_grad for p in own) or nn.utils.parametrize.is_parametrized(module):
        names = {local for local, _ in module.named_parameters()}
        plain = names <= {"weight", "bias"} and "forward" not in vars(module)
        if any(p.requires_grad for p in module.parameters()):
            yield name, module, RULES.get(type(module).forward) if plain else None
    else:
        for local, child in module.named_children():
            yield from _units(f"{name}.{local}".lstrip("."), child)


class _Pass:
    """The state of one call."""

    def __init__(self, size: int, sink: sinks.Gradients | sinks.GhostNorms) -> None:
        self.size, self.sink = size, sink
        self.roots: list[Any] = []  # the first layers' outputs: backward must reach these
        self.expanded: list[tuple[str, Tensor]] = []
        self.in_backward = False  # where checkpointing runs forward again
        self.in_fallback = False


class _Tap:
    """Stands in for a layer's `forward` during a call."""

    def __init__(self, engine: "Layerwise", name: str, layer: nn.Module, rule: Rule) -> None:
        self.engine, self.name, self.layer = engine, name, layer
        self.forward, self.rank = type(layer).forward, rule.sample_rank(layer)
        self.converts = engine.channels_last and isinstance(layer, nn.Conv2d | nn.Conv3d)
        own = torch_private.own_parameters(layer)
        self.detached = {k: p if p is None else p.detach() for k, p in own.items()}
        trainable = {k: p for k, p in own.items() if p is not None and p.requires_grad}
        ways = {"weight": (rule.weight, rule.ghost), "bias": (rule.bias, None)}
        self.shares = [(engine.names[id(p)], *ways[k]) for k, p in trainable.items()]
        last, parameter = list(trainable.items())[-1]
        self.dtype = parameter.dtype
        self.as_root = self.detached | {last: parameter.detach().requires_grad_()}

    def __call__(self, input: Tensor) -> Tensor:
        state = self.engine.state
        if state.in_fallback:
            return self.forward(self.layer, input)
        x = to_channels_last(input) if self.converts else input
        is_root = not x.requires_grad
        own = torch_private.swap_parameters(self.layer, self.as_root if is_root else self.detached)
        try:
            out = self.forward(self.layer, x)
        finally:
            torch_private.swap_parameters(self.layer, own)
        if state.in_backward or not out.requires_grad:
            return out
        if x.dim() <= self.rank or len(x) != state.size:
            raise not_batch_first(self.name, self.layer)
        source = torch_private.view_base(out)  # an in-place activation bypasses a view's hooks
        if source is None:
            source = out
        elif not (source.is_contiguous() and out.is_contiguous() and source.numel() == out.numel()):
            source = out = out.clone()
        for name, _, _ in self.shares:
            state.sink.expect(name)
        held = [x, torch_private.write_count(x)]
        source.register_hook(partial(self._on_gradient, held, None if source is out else out.shape))
        if is_root:
            state.roots.append(get_gradient_edge(source))
        return out

    def _on_gradient(self, held: list[Any], shape: torch.Size | None, g: Tensor | None) -> None:
        if g is None:
            return
        state = self.engine.state
        if not state.in_backward:
            raise Unsupported("The model calls autograd in its own forward. Use method=vmap.")
        x, writes = held
        held.clear()
        if torch_private.write_count(x) != writes:
            raise Unsupported(f"The input of {self.name!r} is changed in place later. Clone it.")
        if shape is not None:
            g = g.reshape(shape)
        if g.dtype != self.dtype:  # autocast
            x, g = x.to(self.dtype) if x.is_floating_point() else x, g.to(self.dtype)
        elif x.dtype != self.dtype and x.is_floating_point():
            x = x.to(self.dtype)
        for name, gradient, ghost in self.shares:
            state.sink.add(name, sinks.Share(gradient, ghost, self.layer, x, g))


class Layerwise(Method):
    state: _Pass

    def __init__(self, problem: Problem, ghost: bool, channels_last: bool, learnt: dict) -> None:
        self.problem, self.ghost, self.channels_last = problem, ghost, channels_last
        self.loss, self.pool = SummedLoss(problem), Pool()
        self.parameters = problem.trainable()
        self.names = {id(p): name for name, p in self.parameters.items()}
        self.taps: dict[nn.Module, Callable[..., Any]] = {}
        for name, module, rule in _units("", problem.model):
            if rule:
                self.taps[module] = _Tap(self, name, module, rule)
            else:
                fallback = learnt.setdefault(module, Fallback(name, module))
                self.taps[module] = partial(self._fall_back, fallback, module.forward)
        self.patched = {m: vars(m)["forward"] for m in self.taps if "forward" in vars(m)}

    def held_bytes(self) -> int:
        return self.pool.held_bytes()

    def _fall_back(self, fallback: Fallback, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self.state
        if state.in_fallback:
            return forward(*args, **kwargs)
        rows = {}
        for local, p in fallback.module.named_parameters():
            if p.requires_grad:
                rows[local] = p.detach().expand(state.size, *p.shape).requires_grad_()
                if not state.in_backward:
                    state.expanded.append((self.names[id(p)], rows[local]))
                    state.sink.expect(self.names[id(p)])
        state.in_fallback = True
        try:
            return fallback((args, kwargs), rows, state.size)
        finally:
            state.in_fallback = False

    def __call__(self, inputs: Any, targets: Any) -> Any:
        size, parameters = batch.batch_size(inputs, targets), self.parameters
        sink = (
            sinks.GhostNorms(parameters, size)
            if self.ghost
            else sinks.Gradients(parameters, size, self.pool)
        )
        state = self.state = _Pass(size, sink)
        for module, tap in self.taps.items():
            vars(module)["forward"] = tap
        try:
            if any(t.requires_grad for t in batch.tensors(inputs)):
                inputs, targets = batch.map_tensors(Tensor.detach, (inputs, targets))
            loss = self.loss(self.problem.forward(inputs), targets, size)
            state.in_backward = True
            wanted = [*parameters.values(), *(rows for _, rows in state.expanded), *state.roots]
            found = torch.autograd.grad(loss, wanted, allow_unused=True)
        finally:
            del self.state
            for module in self.taps:
                del vars(module)["forward"]
            for module, forward in self.patched.items():
                vars(module)["forward"] = forward
        for name, gradient in zip(parameters, found, strict=False):
            if gradient is not None:
                raise Unsupported(
                    f"{name} is used outside its module's forward. Call the module, or use vmap."
                )
        for (name, _), g in zip(state.expanded, found[len(parameters) :], strict=False):
            if g is not None:
                sink.add(name, sinks.Share(_ready, None, None, g, g))
        result = sink.result()
        return self.problem.per_sample.of_rows(result) if isinstance(result, dict) else result


def _ready(layer: None, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    return g.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(g)


def variants(problem: Problem, ghost: bool) -> list[tuple[str, Callable[[Problem], Call]]]:
    """The engines to try, fastest first. A model that calls `view` may refuse channels-last."""
    images = [m for m in problem.model.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)]
    on_cpu = bool(images) and images[0].weight.is_cpu
    engines: list[Callable[[Problem], Call]] = [
        partial(Layerwise, ghost=ghost, channels_last=converts, learnt={})
        for converts in ((True, False) if on_cpu else (False,))
    ]
    if is_chain(problem) and ghost == problem.per_sample.norms_suffice:
        engines.insert(0, Chain)
    return [("ghost" if ghost else "layerwise", engine) for engine in engines]
