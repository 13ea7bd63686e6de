"""A plain multilayer perceptron, run without taps: on a small one they cost more than the sums."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclock.errors import Unsupported
from gradclock.methods.base import Method
from gradclock.methods.layerwise.losses import SampleLosses
from gradclock.methods.layerwise.pool import Pool
from gradclock.methods.layerwise.samples import SampleGradients
from gradclock.methods.layerwise.shares import Dense, FactoredGradient, Outer
from gradclock.methods.problem import Problem
from gradclock.torch_ext.private import has_hooks


def _is_rowwise(layer: nn.Module) -> bool:
    """With its present settings."""
    settings = vars(layer)
    return not settings.get("inplace") and settings.get("dim") in (None, 1, -1)


def _is_activation(layer: nn.Module) -> bool:
    shipped = type(layer).__module__ in (nn.ReLU.__module__, nn.Dropout.__module__)
    return shipped and _is_rowwise(layer) and not list(layer.parameters())


def is_chain(problem: Problem) -> bool:
    model = problem.model
    if type(model) is not nn.Sequential or problem.autocast or problem.work.loss_fn is None:
        return False
    weights = [p for layer in model for p in layer.parameters()]
    plain = all(type(layer) is nn.Linear or _is_activation(layer) for layer in model)
    return plain and len(set(weights)) == len(weights) and all(p.requires_grad for p in weights)


def _squares(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=1).square_()


class Chain(Method):
    follows_samples = True  # none of its layers can mix them

    def __init__(self, problem: Problem) -> None:
        self.problem, self.loss, self.pool = problem, SampleLosses(problem), Pool()
        self.goal, self.parameters = problem.per_sample, problem.trainable()
        self.modules = list(problem.model.modules())
        names = {p: name for name, p in self.parameters.items()}
        # On detached weights, a gradient that reaches a real one shows a use in the loss.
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
        is_plain = all(map(_is_rowwise, self.modules)) and not has_hooks(self.modules)
        if not (is_plain and isinstance(inputs, Tensor) and inputs.dim() == 2):
            raise Unsupported("This is no plain perceptron on rows. Use the general engine.")
        x, given, made = inputs.detach(), [], []
        for forward, weights in self.steps:
            if weights:
                given.append(x.detach())
                made.append(x := F.linear(x, *weights).requires_grad_())
            else:
                x = forward(x)
        wanted = [*made, *self.parameters.values()]
        losses = (
            self.loss.of_output(self.problem, x, targets, len(x)) if self.goal.has_losses else None
        )
        total = self.loss.total(x, targets) if losses is None else losses.sum()
        found = torch.autograd.grad(total, wanted, allow_unused=True)
        if any(gradient is not None for gradient in found[len(made) :]):
            raise Unsupported("The loss uses a weight outside its module. Use method=vmap.")
        layers = zip(self.names, given, found, strict=False)
        if self.goal.norms_suffice:
            first, *rest = (_squares(g).mul_(_squares(x).add_(len(n) - 1)) for n, x, g in layers)
            return sum(rest, first).sqrt_()
        if losses is not None:
            shares: dict[str, list[FactoredGradient]] = {}
            for (weight, *bias), x, g in layers:
                shares[weight] = [Outer(g[:, None], x[:, None])]
                shares |= {name: [Dense(g)] for name in bias}
            squares = [share.squares() for [share] in shares.values()]
            return self.goal.of_samples(SampleGradients(self.parameters, shares, losses, squares))
        result = {}
        for (weight, *bias), x, g in layers:
            out = self.pool.lease(weight, len(x), self.parameters[weight])
            result[weight] = torch.mul(g.unsqueeze(2), x.unsqueeze(1), out=out)
            for name in bias:  # the last comes from the loss, which may hand back a caller's tensor
                result[name] = (g.clone() if g is found[len(made) - 1] else g).contiguous()
        return self.goal.of_rows(result)
