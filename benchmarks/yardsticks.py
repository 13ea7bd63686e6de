"""Two entries of the race that are not methods of gradclock."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradclock import Unsupported
from gradclock.methods.loop import loop
from gradclock.methods.problem import Call, Problem
from gradclock.torch_ext.private import write_count


def _until_changed(problem: Problem, compute: Call) -> Callable[[Any, Any], Any]:
    """Keeps a result until the check changes the weights or the batch."""
    weights, kept = list(problem.model.parameters()), {}

    def current(inputs: torch.Tensor, targets: torch.Tensor) -> Any:
        key = tuple(map(write_count, (inputs, targets, *weights)))
        if key not in kept:
            kept.clear()
            kept[key] = compute(inputs, targets)
        return kept[key]

    return current


def floor(problem: Problem) -> Call:
    """Only fills memory of the result's size. The gradients that it returns are not timed."""
    right = _until_changed(problem, loop(problem))
    weights = list(problem.trainable().values())
    block = weights[0].new_empty(len(problem.work.inputs) * sum(p.numel() for p in weights))

    def call(inputs: torch.Tensor, targets: torch.Tensor) -> Any:
        block.fill_(1)
        return right(inputs, targets)

    return call


def jax_vmap(problem: Problem) -> Call:
    """`jit(vmap(grad))` on an MLP, its weights and batch already JAX's own."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    layers = list(problem.model.named_children())
    if not all(isinstance(layer, nn.Linear | nn.ReLU) for _, layer in layers):
        raise Unsupported("The JAX entry is written only for MLPs.")

    def loss(weights: dict[str, Any], x: Any, y: Any) -> Any:
        for name, layer in layers:
            is_linear = isinstance(layer, nn.Linear)
            x = (
                weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]
                if is_linear
                else jax.nn.relu(x)
            )
        squared = isinstance(problem.work.loss_fn, nn.MSELoss)
        return ((x - y) ** 2).mean() if squared else -jax.nn.log_softmax(x)[y]

    def handed_over(*batch: torch.Tensor) -> Any:
        data = problem.trainable(), *batch
        return jax.tree.map(lambda t: jax.dlpack.from_dlpack(t.detach().clone()), data)

    gradients = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, 0, 0)))
    arguments = _until_changed(problem, handed_over)

    def call(inputs: torch.Tensor, targets: torch.Tensor) -> Any:
        result = jax.block_until_ready(gradients(*arguments(inputs, targets)))
        return {name: torch.from_dlpack(array) for name, array in result.items()}

    return call
