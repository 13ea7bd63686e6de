"""Random graphs of operators, with shared and derived weights, against the loop in float64."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradclock
from support import by_definition, finite_product, hold_samples, seeds

# Each takes tensors of shape (B, N, N), and `m()` and `v()` give a matrix or a vector from weights.
MOVES = {
    "linear": lambda x, y, m, v: F.linear(x, m(), v()),
    "from the left": lambda x, y, m, v: m() @ x,
    "einsum": lambda x, y, m, v: torch.einsum("bij,ik->bkj", x, m()),
    "folded": lambda x, y, m, v: torch.addmm(v(), x.flatten(0, 1), m(), alpha=0.5).view_as(x),
    "sequence first": lambda x, y, m, v: (x.transpose(0, 1).contiguous() @ m()).transpose(0, 1),
    "batch last": lambda x, y, m, v: (
        (m() @ x.permute(1, 2, 0).flatten(1)).view(*x.shape[1:], -1).permute(2, 0, 1)
    ),
    "vector": lambda x, y, m, v: y * (x @ v())[..., None],
    "added": lambda x, y, m, v: m() - x + v()[:, None],
    "scaled": lambda x, y, m, v: x * v() / (1 + m().square()),
    "scalar": lambda x, y, m, v: x * v().sum().tanh() + y,
    "chosen": lambda x, y, m, v: torch.where(y > 0, x, m()),
    "lerp": lambda x, y, m, v: torch.lerp(x, y, v().sigmoid()),
    "power": lambda x, y, m, v: (1 + x.square()) ** v().tanh(),
    "addcmul": lambda x, y, m, v: torch.addcmul(v(), x, m()),
    "token": lambda x, y, m, v: torch.cat([v().expand(len(x), 1, -1), x[:, 1:]], 1),
    "repeated": lambda x, y, m, v: torch.bmm(x, m().repeat(len(x), 1, 1)),
    "layer norm": lambda x, y, m, v: F.layer_norm(x, x.shape[2:], v(), v()),
    "rms norm": lambda x, y, m, v: F.rms_norm(x, x.shape[1:], m(), 1e-3),
    "group norm": lambda x, y, m, v: F.group_norm(x, 1, v(), v()),
    "instance norm": lambda x, y, m, v: F.instance_norm(x, weight=v(), bias=v(), eps=0.1),
    "frozen statistics": lambda x, y, m, v: F.batch_norm(
        x, v().detach(), v().detach().exp(), v(), v()
    ),
    "convolution": lambda x, y, m, v: F.conv1d(x, m()[..., None], v()),
    "depthwise": lambda x, y, m, v: F.conv1d(x, m()[:, None, :3], None, 1, 1, 1, x.shape[1]),
    "transposed": lambda x, y, m, v: F.conv_transpose2d(
        x[:, None], m()[None, None, :3, :3], None, 1, 1
    )[:, 0],
    "frames": lambda x, y, m, v: F.conv1d(
        x.flatten(0, 1)[:, None], v()[None, None, :3], padding=1
    ).view_as(x),
    "prelu": lambda x, y, m, v: F.prelu(x, v()),
    "embedding": lambda x, y, m, v: y + F.embedding(x.argmax(2), m(), padding_idx=1),
    "table": lambda x, y, m, v: y + m()[x.argmin(1)],
    "bag": lambda x, y, m, v: y + F.embedding_bag(x.argmax(2), m())[:, None],
    "attention": lambda x, y, m, v: F.scaled_dot_product_attention(
        x[:, None], y[:, None], y[:, None], m()
    )[:, 0],
    "queries": lambda x, y, m, v: (m() @ x.mT).softmax(-1) @ y,
    "bilinear": lambda x, y, m, v: F.bilinear(x, y, m()[:, None] * m()),
    "distances": lambda x, y, m, v: torch.cdist(x, m()),
    "spectral": lambda x, y, m, v: torch.fft.ifft(torch.fft.fft(x) * torch.complex(v(), v())).real,
    "sorted": lambda x, y, m, v: (x[(o := y.sum((1, 2)).argsort())] @ m())[o.argsort()],
    "routed": lambda x, y, m, v: x.index_put([k := y.sum(2) > 0], x[k] @ m()),
    "halves": lambda x, y, m, v: sum((torch.cat([x, y]) @ m()).tanh().chunk(2)),
    "stacked": lambda x, y, m, v: (torch.stack([x, y]) @ m()).prod(0),
    "one by one": lambda x, y, m, v: (lambda w: torch.stack([row @ w for row in x]))(m()),
    "in place": lambda x, y, m, v: (z := x.clone(), z[:, 0].add_(v()))[0],
    "assigned": lambda x, y, m, v: (z := x.clone(), z.__setitem__((slice(None), 0), v()))[0],
    "recomputed": lambda x, y, m, v: checkpoint(
        lambda x, w: (x @ w).sin() @ w, x, m(), use_reentrant=False
    ),
    "running sum": lambda x, y, m, v: x.cumsum(1).flip(2).roll(1, 1) + y.amax(2, keepdim=True),
}
MATRICES = [
    *[lambda a, b, u: a] * 4,
    lambda a, b, u: a.T,
    lambda a, b, u: a + b[:, :2] @ a[:2],
    lambda a, b, u: u[:, None] * F.normalize(a),
    lambda a, b, u: a.tril() + u.diag(),
    lambda a, b, u: F.embedding(torch.arange(len(a)) // 2, a),
    lambda a, b, u: torch.cat([a[:1], b[1:]]),
    lambda a, b, u: torch.linalg.matrix_exp(a - a.T),
]
VECTORS = [
    *[lambda a, b, u: u] * 3,
    lambda a, b, u: 1 + u,
    lambda a, b, u: a[0],
    lambda a, b, u: (a @ u).softmax(0),
    lambda a, b, u: a.unbind(1)[1] + b.mean(0),
]
NOT_TWICE = dict.fromkeys(["bag", "distances"], "no second derivative")
REFUSED = {
    "double_backward": NOT_TWICE,
    "forward_over_reverse": NOT_TWICE,
    "reverse_over_forward": NOT_TWICE | {"recomputed": "saved tensor hooks"},
}


class Graph(nn.Module):
    def __init__(self, seed, width, moves):
        super().__init__()
        self.seed, self.moves = seed, moves
        self.matrices = nn.ParameterList([*torch.randn(4, width, width).double() / width**0.5])
        self.vectors = nn.ParameterList([*torch.randn(3, width).double()])

    def forward(self, x):
        r, made, shared = random.Random(self.seed), [x, x.cos()], {}

        def weight(forms):
            def draw():
                if forms[0] not in shared or r.random() < 0.8:
                    pick = [r.choice(list(w)) for w in (*[self.matrices] * 2, self.vectors)]
                    shared[forms[0]] = r.choice(forms)(*pick)
                return shared[forms[0]]

            return draw

        for name in ("linear", *self.moves):
            moved = MOVES[name](made[-1], r.choice(made), weight(MATRICES), weight(VECTORS))
            made.append(moved.tanh() + made[-1] / 2)
        return made[-1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", seeds(len(MOVES), 3 * len(MOVES)))
def test_a_random_graph_agrees_with_the_loop(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    width, moves = r.choice([3, 4, 6]), r.choices(list(MOVES), k=r.randint(0, 4))
    moves.insert(r.randint(0, len(moves)), list(MOVES)[seed % len(MOVES)])
    print(moves)
    model, loss_fn = Graph(seed, width, moves), nn.MSELoss()
    function = gradclock.sample_gradients(model, loss_fn, "layerwise")
    for size in (width, r.choice([2, 5, 9])):  # at first, no axis stands out by its length
        inputs, targets = torch.randn(2, size, width, width).double()
        hold_samples(function(inputs, targets), by_definition(model, loss_fn, inputs, targets))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", seeds(12, len(MOVES)))
def test_a_random_graphs_product_agrees_with_finite_differences_or_is_refused(seed):
    torch.manual_seed(seed)
    smooth = [name for name in MOVES if name not in ("frozen statistics", "embedding")]
    moves = [smooth[seed % len(smooth)], *random.Random(seed).choices(smooth, k=2)]
    model, data = Graph(seed, 4, moves), (nn.MSELoss(), *torch.randn(2, 5, 4, 4).double())
    vector = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    expected = finite_product(model, *data, vector, step=1e-7)
    for method in ("double_backward", "forward_over_reverse", "reverse_over_forward"):
        product = gradclock.hvp(model, data[0], method)
        causes = [REFUSED[method][move] for move in moves if move in REFUSED[method]]
        if causes:
            with pytest.raises(gradclock.Unsupported, match="|".join(causes)):
                product(*data[1:], vector)
        else:
            torch.testing.assert_close(product(*data[1:], vector), expected, rtol=1e-4, atol=1e-5)
