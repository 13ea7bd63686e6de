"""A plain multilayer perceptron, run without taps: on a small one they cost more than the sums."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclock.errors import Unsupported
from gradclock.methods.base import Method
from gradclock.methods.layerwise.losses import SummedLoss
from gradclock.methods.layerwise.pool import Pool
from gradclock.methods.problem import Problem
from gradclock.torch_private import has_hooks


def _is_activation(layer: nn.Module) -> bool:
    shipped = type(layer).__module__ in (nn.ReLU.__module__, nn.Dropout.__module__)
    return shipped and not getattr(layer, "inplace", False) and not list(layer.parameters())


def is_chain(problem: Problem) -> bool:
    model = problem.model
    if type(model) is not nn.Sequential or problem.autocast:
        return False
    weights = [p for layer in model for p in layer.parameters()]
    plain = all(type(layer) is nn.Linear or _is_activation(layer) for layer in model)
    return plain and len(set(weights)) == len(weights) and all(p.requires_grad for p in weights)


def _squares(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=1).square_()


class Chain(Method):
    def __init__(self, problem: Problem) -> None:
        self.loss, self.pool = SummedLoss(problem), Pool()
        self.wants_norm, self.of_rows = problem.per_sample.norms_suffice, problem.per_sample.of_rows
        self.parameters = problem.trainable()
        self.modules = list(problem.model.modules())
        names = {p: name for name, p in self.parameters.items()}
        # Detached weights, as in the general engine: a gradient at a real one is a use elsewhere.
        self.steps: list[tuple[Any, list[Tensor]]] = [
            (layer.forward, [p.detach() for p in layer.parameters()])
            for layer in problem.model  # type: ignore[attr-defined]
        ]
        self.names = [
            [names[p] for p in m.parameters()] for m in self.modules if type(m) is nn.Linear
        ]

    def held_bytes(self) -> int:
        return self.pool.held_bytes()

    def __call__(self, inputs: Any, targets: Any) -> Any:
        if not isinstance(inputs, Tensor) or inputs.dim() != 2 or has_hooks(self.modules):
            raise Unsupported("This is no plain perceptron on rows. Use the general engine.")
        x, given, made = inputs.detach(), [], []
        for forward, weights in self.steps:
            if weights:
                given.append(x.detach())
                made.append(x := F.linear(x, *weights).requires_grad_())
            else:
                x = forward(x)
        wanted = [*made, *self.parameters.values()]
        found = torch.autograd.grad(self.loss(x, targets, len(x)), wanted, allow_unused=True)
        if any(gradient is not None for gradient in found[len(made) :]):
            raise Unsupported("The loss uses a weight outside its module. Use method=vmap.")
        layers = zip(self.names, given, found, strict=False)
        if self.wants_norm:
            first, *rest = (_squares(g).mul_(_squares(x).add_(len(n) - 1)) for n, x, g in layers)
            return sum(rest, first).sqrt_()
        result = {}
        for (weight, *bias), x, g in layers:
            out = self.pool.lease(weight, len(x), self.parameters[weight])
            result[weight] = torch.mul(g.unsqueeze(2), x.unsqueeze(1), out=out)
            for name in bias:  # the last comes from the loss, which may hand back a caller's tensor
                result[name] = (g.clone() if g is found[len(made) - 1] else g).contiguous()
        return self.of_rows(result)
