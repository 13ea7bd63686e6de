"""LSTMs and GRUs in plain operators, since a GPU's fused cells have no forward mode.

Each public function takes the arguments of torch's own, such as `torch.lstm`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradclock.torch_ext import batch

States = Sequence[Tensor]  # the hidden state, and an LSTM's cell state
Cell = Callable[[Tensor, Tensor, States], States]  # of the gates from the input and from the state


def _lstm_step(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    i, f, g, o = (from_input + from_hidden).chunk(4, 1)
    c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_step(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    (r, z, n), (hidden_r, hidden_z, hidden_n) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (n + (r + hidden_r).sigmoid() * hidden_n).tanh()
    return (new + (z + hidden_z).sigmoid() * (states[0] - new),)


def _direction(
    cell: Cell, x: Tensor, sizes: list[int], states: States, weights: Sequence[Tensor],
    biased: bool, backwards: bool,
) -> tuple[Tensor, States]:  # fmt: skip
    """The outputs and the last states. `x` is packed: `sizes` has each step's number of rows."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias = rest[:2] if biased else (None, None)
    projection = rest[-1] if len(rest) % 2 else None
    steps, outputs = F.linear(x, input_weight, input_bias).split(sizes), []
    for gates in reversed(steps) if backwards else steps:
        rows, is_whole = len(gates), len(gates) == len(states[0])
        active = states if is_whole else [state[:rows] for state in states]
        h, *c = cell(gates, F.linear(active[0], hidden_weight, hidden_bias), active)
        outputs.append(h if projection is None else F.linear(h, projection))
        new = [outputs[-1], *c]
        if not is_whole:
            new = [torch.cat([part, old[rows:]]) for part, old in zip(new, states, strict=True)]
        states = new
    return torch.cat(outputs[::-1] if backwards else outputs), states


def _packed(
    cell: Cell, x: Tensor, sizes: list[int], states: States, weights: Sequence[Tensor],
    biased: bool, layers: int, dropout: float, training: bool, both_ways: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    each, last = len(weights) // len(states[0]), list[States]()
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training and layer > 0), []
        for backwards in (False, True)[: 1 + both_ways]:
            n = len(last)
            own = [state[n] for state in states], weights[each * n : each * (n + 1)]
            output, final = _direction(cell, x, sizes, *own, biased, backwards)
            outputs.append(output)
            last.append(final)
        x = torch.cat(outputs, 1)
    return x, *map(torch.stack, zip(*last, strict=True))


def _layers(cell: Cell, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if not isinstance(args[2], bool):  # it is packed, and each step's size comes first
        return _packed(cell, x, args[0].tolist(), batch.tensors(args[1]), *args[2:])
    states, settings, batch_first = batch.tensors(args[0]), args[1:-1], args[-1]
    x = x.transpose(0, 1) if batch_first else x
    output, *last = _packed(cell, x.flatten(0, 1), [x.shape[1]] * len(x), states, *settings)
    output = output.unflatten(0, x.shape[:2])
    return output.transpose(0, 1) if batch_first else output, *last


def lstm(*args: Any) -> tuple[Tensor, ...]:
    return _layers(_lstm_step, *args)


def gru(*args: Any) -> tuple[Tensor, ...]:
    return _layers(_gru_step, *args)


def lstm_cell(
    x: Tensor, hx: States, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> States:
    return _lstm_step(F.linear(x, w_ih, b_ih), F.linear(hx[0], w_hh, b_hh), hx)


def gru_cell(
    x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    return _gru_step(F.linear(x, w_ih, b_ih), F.linear(hx, w_hh, b_hh), [hx])[0]
