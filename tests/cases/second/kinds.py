"""A second case of each cause: the same mistake through another function, nested among other costs.

Each factory takes `fixed`. The line to blame ends in a comment that names its cause.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Among(nn.Module):
    """Runs the case two modules deep, beside a healthy layer."""

    def __init__(self, inner):
        super().__init__()
        self.body = nn.Sequential(nn.Identity(), inner)
        self.other = nn.Linear(256, 256)
        self.register_buffer("rows", torch.randn(128, 256))

    def forward(self, x):
        return self.body(x).square().mean() + self.other(self.rows).square().mean()


def case(inner, inputs):
    return Among(inner), inputs, None, None


class Part(nn.Module):
    def __init__(self, fixed, **members):
        super().__init__()
        self.fixed = fixed
        for name, member in members.items():
            setattr(self, name, member)


class Windows(Part):
    def forward(self, x):
        signal, total = self.lift(x), 0
        if self.fixed:
            return sum(piece.tanh() for piece in signal.split(2, 1))
        for start in range(0, signal.shape[1], 2):
            window = torch.index_select(signal, 1, torch.arange(start, start + 2))  # select_in_loop
            total = total + window.tanh()
        return total


def select_in_loop(batch_size=16, fixed=False):
    return case(Windows(fixed, lift=nn.Linear(4, 128)), torch.randn(batch_size, 300, 4))


class History(Part):
    def forward(self, x):
        states = [self.lift(x)]
        for _ in range(200):
            states.append(states[-1] * 0.99)
            if not self.fixed:
                path = torch.hstack(states)  # cat_in_loop
        return torch.hstack(states) if self.fixed else path


def cat_in_loop(batch_size=32, fixed=False):
    return case(History(fixed, lift=nn.Linear(4, 256)), torch.randn(batch_size, 4))


class Table(Part):
    def forward(self, x):
        state, rows = self.lift(x), []
        table = state.new_zeros(150, *state.shape)
        for step in range(150):
            state = state * 0.99
            rows.append(state)
            if not self.fixed:
                table.index_copy_(0, torch.tensor([step]), state[None])  # inplace_write_loop
        return torch.stack(rows) if self.fixed else table


def inplace_write_loop(batch_size=32, fixed=False):
    return case(Table(fixed, lift=nn.Linear(4, 128)), torch.randn(batch_size, 4))


class Bags(Part):
    def forward(self, ids):
        return self.items(ids)  # dense_embedding


def dense_embedding(batch_size=64, fixed=False):
    items = nn.EmbeddingBag(300_000, 48, mode="sum", sparse=fixed)
    return case(Bags(fixed, items=items), torch.randint(300_000, (batch_size, 10)))


class Pairs(Part):
    def forward(self, x):
        left = x[..., 0].contiguous() if self.fixed else x[..., 0]
        return torch.baddbmm(self.bias, left, self.weight)  # strided_operand


def strided_operand(batch_size=4096, fixed=False):
    weight, bias = nn.Parameter(torch.randn(batch_size, 12, 4)), nn.Parameter(torch.zeros(4))
    return case(Pairs(fixed, weight=weight, bias=bias), torch.randn(batch_size, 12, 12, 2))


class Repeated(Part):
    def forward(self, x):
        if self.fixed:
            return x @ self.weight
        copies = self.weight.repeat(len(x), 1, 1)  # broadcast_matmul
        return torch.bmm(x[:, None], copies)[:, 0]


def broadcast_matmul(batch_size=128, fixed=False):
    weight = nn.Parameter(torch.randn(200, 200))
    return case(Repeated(fixed, weight=weight), torch.randn(batch_size, 200))


class Smooth(Part):
    def forward(self, x):
        x = self.filters(x)
        return F.avg_pool2d(x, 7, 1, 3)  # memory_format


def memory_format(batch_size=8, fixed=False):
    layout = torch.channels_last if fixed else torch.contiguous_format
    model, images, *rest = case(
        Smooth(fixed, filters=nn.Conv2d(3, 32, 1)), torch.randn(batch_size, 3, 32, 32)
    )
    return model.to(memory_format=layout), images.to(memory_format=layout), *rest


class Blur(Part):
    def forward(self, x):
        x = self.filters(x)
        return F.conv2d(x.to(self.kernel.dtype), self.kernel, padding=2)


def float64(batch_size=8, fixed=False):
    values = np.random.rand(32, 32, 5, 5).astype("float32" if fixed else "float64") / 800
    kernel = torch.from_numpy(values)  # float64
    blur = Blur(fixed, filters=nn.Conv2d(3, 32, 1), kernel=kernel)
    return case(blur.to(memory_format=torch.channels_last), torch.randn(batch_size, 3, 24, 24))


def anomaly_mode(batch_size=8, fixed=False):
    torch.set_anomaly_enabled(not fixed)  # anomaly_mode
    layers = (layer for _ in range(40) for layer in (nn.Linear(8, 8), nn.SiLU()))
    return case(nn.Sequential(*layers), torch.randn(batch_size, 8))


class Tally(Part):
    def forward(self, x):
        total = self.total.detach() if self.fixed else self.total
        self.total = total + self.layer.weight  # growing_graph
        return self.layer(x) + 1e-3 * self.total.mean()


def growing_graph(batch_size=8, fixed=False):
    return case(
        Tally(fixed, layer=nn.Linear(64, 64), total=torch.zeros(64, 64)),
        torch.randn(batch_size, 64),
    )


class Attacked(Part):
    def forward(self, x):
        return self.layers(x)  # unneeded_gradients


def unneeded_gradients(batch_size=2, fixed=False):
    layers = nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 512))
    model, *rest = case(Attacked(fixed, layers=layers), torch.randn(batch_size, 2048))
    return model.requires_grad_(not fixed), *rest


class Gate(Part):
    def forward(self, x):
        if self.fixed:
            return self.layer(x * (x > 0))
        mask = [[1.0 if value > 0 else 0.0 for value in row] for row in x]  # scalar_reads
        return self.layer(x * torch.tensor(mask))


def scalar_reads(batch_size=32, fixed=False):
    return case(Gate(fixed, layer=nn.Linear(64, 8)), torch.randn(batch_size, 64))


class Faded(Part):
    def forward(self, x):
        return self.layer(x * (1.0 if self.fixed else 1e-39))  # denormals


def denormals(batch_size=512, fixed=False):
    return case(Faded(fixed, layer=nn.Linear(512, 512)), torch.randn(batch_size, 512))
