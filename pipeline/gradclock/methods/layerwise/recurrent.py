"""Recurrent layers without their fused kernels, which keep the gates' gradients to themselves."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gradclock.methods.ownership.tracker import row_by_row

_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class HiddenProduct(torch.autograd.Function):
    """Marks that `hidden @ weight.T` will be added to the gates. It has a rule."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, hidden: Tensor) -> Tensor:
        ctx.hidden = hidden  # still to be filled
        return gates.view_as(gates)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return g, None, None


class Lstm(torch.autograd.Function):
    """One direction of an LSTM, time first. It is one node, where torch's steps are ten each."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, h: Tensor, c: Tensor, weight: Tensor, hs: Tensor) -> Any:
        gates, cs, across = gates.clone(), torch.empty_like(hs), weight.T.contiguous()
        hs[:1], cs[:1], width = h, c, hs.shape[2]
        # tanh(x) is 2 sigmoid(2x) - 1, so one call serves all four gates.
        for doubled in (gates, across):
            doubled[..., 2 * width : 3 * width] *= 2
        h, c = hs[0], cs[0]
        for step, i, f, g, o, h_next, c_next in zip(
            gates, *gates.chunk(4, 2), hs[1:], cs[1:], strict=True
        ):
            step.addmm_(h, across).sigmoid_()
            c = torch.mul(f, c, out=c_next).addcmul_(i, g, value=2).sub_(i)
            h = torch.tanh(c, out=h_next).mul_(o)
        ctx.save_for_backward(gates, cs, weight)
        return hs[1:].clone(), cs[-1:].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dhs: Tensor, dc: Tensor) -> Any:
        gates, cs, weight = ctx.saved_tensors
        (i, f, g, o), squashed = gates.chunk(4, 2), cs[1:].tanh()
        slopes = torch.addcmul(gates, gates, gates, value=-1)
        for slope, factor in zip(
            slopes.chunk(4, 2), (2 * g - 1, cs[:-1], 4 * i, squashed), strict=True
        ):
            slope.mul_(factor)
        to_cell, parts = (1 - squashed.square()).mul_(o), slopes.unflatten(2, (4, -1))
        dh, dc = torch.zeros_like(dc[0]), dc[0].clone()
        steps = zip(dhs, to_cell, f, parts[:, :, :3], parts[:, :, 3], slopes, strict=True)
        for given, through, forget, by_cell, by_output, step in reversed(list(steps)):
            by_output.mul_(dh.add_(given))
            by_cell.mul_(dc.addcmul_(dh, through)[:, None])
            dc.mul_(forget)
            dh = step @ weight
        return slopes, dh[None], dc[None], None, None


class Gru(torch.autograd.Function):
    """One direction of a GRU. `recurrent` holds the bias to which `h @ weight.T` is added."""

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, recurrent: Tensor, h: Tensor, weight: Tensor, hs: Tensor
    ) -> Any:
        width, across = hs.shape[2], weight.T.contiguous()
        sums, new = recurrent.contiguous().clone(), gates[..., 2 * width :].contiguous().clone()
        sums[..., : 2 * width] += gates[..., : 2 * width]
        hs[:1], h = h, hs[0]
        steps = sums, sums[..., : 2 * width], *sums.chunk(3, 2), new, hs[1:]
        for step, both, reset, update, recalled, n, h_next in zip(*steps, strict=True):
            step.addmm_(h, across)
            both.sigmoid_()
            h = torch.lerp(n.addcmul_(reset, recalled).tanh_(), h, update, out=h_next)
        ctx.save_for_backward(sums, new, weight)
        ctx.before = hs[:-1]
        return hs[1:].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dhs: Tensor) -> Any:
        sums, new, weight = ctx.saved_tensors
        reset, update, recalled = sums.chunk(3, 2)
        by_new = (1 - new.square()).mul_(1 - update)
        by_recalled = by_new * reset
        by_reset = (by_recalled * recalled).mul_(1 - reset)
        by_update = (ctx.before - new).mul_(update).mul_(1 - update)
        parts, totals = torch.stack([by_reset, by_update, by_recalled], 2), dhs.contiguous().clone()
        slopes, dh = parts.flatten(2), torch.zeros_like(dhs[0])
        for total, kept, part, step in reversed(
            list(zip(totals, update, parts, slopes, strict=True))
        ):
            part.mul_(total.add_(dh)[:, None])
            dh = (total * kept).addmm_(step, weight)
        by_gates = torch.cat([parts[:, :, :2].flatten(2), by_new.mul_(totals)], 2)
        return by_gates, slopes, dh[None], None, None


def _direction(x: Tensor, states: list[Tensor], weights: list[Tensor]) -> tuple[Tensor, ...]:
    """Each step's output, and an LSTM's last cell."""
    from_input, from_hidden, *biases = weights
    is_gru = len(states) == 1
    bias = None if not biases else biases[0] if is_gru else torch.add(*biases)
    gates = F.linear(x, from_input, bias)
    hs = gates.new_empty(len(x) + 1, *states[0].shape[1:])
    *states, fixed = (t.to(gates.dtype) for t in (*states, from_hidden.detach()))
    if is_gru:
        added = (biases[1].to(gates.dtype) if biases else gates.new_zeros(())).expand_as(gates)
        given = gates, HiddenProduct.apply(added, from_hidden, hs[:-1]), *states
    else:
        given = HiddenProduct.apply(gates, from_hidden, hs[:-1]), *states
    with row_by_row(1, *given) as results:
        results += [Gru.apply(*given, fixed, hs)] if is_gru else Lstm.apply(*given, fixed, hs)
    return tuple(results)


def _layers(
    x: Tensor, states: list[Tensor], weights: list[Tensor], biased: bool, layers: int,
    dropout: float, training: bool, both_ways: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    x, each = x.transpose(0, 1) if batch_first else x, 4 if biased else 2
    last: list[list[Tensor]] = []
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training and layer > 0).contiguous(), []
        for backwards in (False, True)[: 1 + both_ways]:
            n = len(last)
            own = [state[n : n + 1] for state in states], weights[each * n : each * (n + 1)]
            h, *cell = _direction(x.flip(0) if backwards else x, *own)
            outputs.append(h.flip(0) if backwards else h)
            last.append([h[-1], *(c[0] for c in cell)])
        x = torch.cat(outputs, 2) if both_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


class Unfused(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if func not in _RECURRENT or kwargs:
            return func(*args, **(kwargs or {}))
        is_packed = not isinstance(args[3], bool)
        if func is torch.lstm and not is_packed and args[1][0].shape == args[1][1].shape:
            return _layers(*args)
        if func is torch.gru and not is_packed:
            return _layers(args[0], [args[1]], *args[2:])
        backends: Any = torch.backends.mkldnn, torch.backends.cudnn
        before = [backend.enabled for backend in backends]
        try:
            for backend in backends:
                backend.enabled = False
            return func(*args)
        finally:
            for backend, enabled in zip(backends, before, strict=True):
                backend.enabled = enabled
