"""Other libraries' Hessian-vector products, with the attention backend that ours get."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradclock.methods.kernels import PlainKernels
from gradclock.methods.problem import Call, Problem, substituted


def functional_hvp(problem: Problem) -> Call:
    weights, run = problem.trainable(), substituted(problem.model)
    [vector] = problem.arguments()

    def call(inputs: Any, targets: Any) -> Any:
        def loss(*values: torch.Tensor) -> torch.Tensor:
            point = dict(zip(weights, values, strict=True))
            return run(point, lambda: problem.loss(inputs, targets))

        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.functional.hvp(loss, (*weights.values(),), (*vector.values(),))[1]

    return call


def curvlinops(problem: Problem, compile: bool = False, plain_norms: bool = False) -> Call:
    """Its operator is built once, and without its check of determinism."""
    from curvlinops import HessianLinearOperator

    weights, data = list(problem.trainable().values()), [problem.data]
    vector = list(problem.arguments()[0].values())
    hessian = HessianLinearOperator(
        problem.model, problem.work.loss_fn, weights, data, check_deterministic=False
    )

    def product() -> Any:
        return hessian @ vector

    product = torch.compile(product) if compile else product

    def call(inputs: Any, targets: Any) -> Any:
        data[0] = inputs, targets
        with PlainKernels(norms=True) if plain_norms else sdpa_kernel(SDPBackend.MATH):
            return product()

    return call
