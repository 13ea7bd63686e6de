"""The Hessian of the batch's loss by the trainable weights, times a vector: `{name: Tensor}`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradclock.errors import BadInput, Unsupported
from gradclock.methods.hvp import twice_differentiable
from gradclock.methods.kernels import PlainKernels, differentiates
from gradclock.methods.problem import Gradients, Problem, substituted
from gradclock.methods.reverse import Autograd, Backward, few_that_run, muted, nodes_behind
from gradclock.quantities import Quantity
from gradclock.torch_private import gradient_hooks
from gradclock.workloads import batch
from gradclock.workloads.randomness import Frozen

# A step, and how far its finite difference may be off. The small ones slip between a ReLU's kinks;
# the large ones are for a model that rounds to float32 on the way.
_STEPS = (1e-7, 1e-4), (1e-9, 1e-3), (1e-3, 5e-3), (1e-4, 1e-2), (1e-2, 1e-2)


def _random(weights: Gradients, seed: int) -> Gradients:
    """From NumPy, which no check freezes and no device changes."""
    draw = partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    return {
        n: torch.empty_like(p).copy_(torch.as_tensor(draw(p.shape))) for n, p in weights.items()
    }


def _by_name(model: nn.Module, vector: Any, weights: Gradients) -> Mapping[str, Any]:
    if isinstance(vector, list | tuple) and len(vector) == len(weights):
        return dict(zip(weights, vector, strict=True))
    if not isinstance(vector, Mapping):
        count = f" of {len(vector)} items" if isinstance(vector, list | tuple) else ""
        raise BadInput(
            f"The vector is a {type(vector).__name__}{count}. Pass a dict with a tensor for each "
            f"of the {len(weights)} trainable parameters, by name."
        )
    for name in weights.keys() - vector.keys():
        raise BadInput(f"The vector lacks {name!r}. Give it, or None for zeros.")
    if vector.keys() != weights.keys():  # a frozen parameter's entry has no effect
        for name in vector.keys() - dict(model.named_parameters()).keys():
            raise BadInput(
                f"The vector has {name!r}, which named_parameters() lacks. Leave it out."
            )
    return vector


def take_vector(model: nn.Module, vector: Any, given: dict[str, Tensor]) -> None:
    """Copy a caller's vector into the tensors that the methods read."""
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    vector = _by_name(model, vector, weights)
    for name, p in weights.items():
        value, held = vector[name], given.get(name)
        if value is not None and not (isinstance(value, Tensor) and value.shape == p.shape):
            found = (
                f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
            )
            raise BadInput(f"The vector's {name!r} {found}. Give it shape {tuple(p.shape)}.")
        if held is None or (held.shape, held.dtype, held.device) != (p.shape, p.dtype, p.device):
            held = given[name] = torch.empty_like(p)
        held.zero_() if value is None else held.copy_(value.detach().to_dense())


class Hvp(Quantity):
    noun, baseline, yardstick = "Hessian-vector product", "double_backward", "gradient"

    def arguments(self, problem: Problem) -> tuple[Gradients]:
        """The vector. Where nobody gave one, it is random."""
        if not problem.given:
            problem.given.update(_random(problem.trainable(), 0))
        return (problem.given,)

    def reference(self, problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
        weights, [vector] = problem.trainable(), problem.arguments()
        kernels = PlainKernels(norms=differentiates(problem, inputs, targets))
        with twice_differentiable(), kernels, muted(gradient_hooks(weights.values())):
            gradients = Autograd(problem, create_graph=True)(inputs, targets)
            slope = sum((g * vector[n]).sum() for n, g in gradients.items() if g is not None)
            found = Backward(problem).differentiate([torch.as_tensor(slope)], weights)
        yield found

    def require_defined(self, problem: Problem, inputs: Any, targets: Any) -> list[str]:
        """Autograd drops, without a word, what a hand-written backward hides from it."""
        with problem.restored():
            behind = nodes_behind(problem.loss(*batch.cloned((inputs, targets))))
            custom = {
                type(n).__name__
                for n in behind
                if isinstance(n, torch.autograd.function.BackwardCFunction)
            }
        if "CheckpointFunctionBackward" in custom:
            raise Unsupported(
                "A reentrant checkpoint has no second derivative. Pass use_reentrant=False."
            )
        if problem.varying and not custom:
            return []
        few = few_that_run(problem, inputs, targets)
        try:
            agrees = problem.in_float64(self._matches_differences, *few)
        except (RuntimeError, TypeError):  # it has no float64
            agrees = self._matches_differences(problem, *few)
        if custom and not agrees:
            names = ", ".join(sorted(name.removesuffix("Backward") for name in custom)[:3])
            raise Unsupported(
                f"Autograd's second derivative is not what finite differences give, and the model "
                f"has a hand-written backward: {names}. Write that in differentiable operators of "
                "its saved inputs and outputs, and test it with torch.autograd.gradgradcheck."
            )
        doubt = (
            "Finite differences did not confirm autograd's product. That is to be expected where "
            "the model detaches a tensor, or rounds."
        )
        return [doubt] * (not agrees)

    def _matches_differences(self, problem: Problem, inputs: Any, targets: Any) -> bool:
        weights, [vector] = problem.trainable(), problem.arguments()
        nudge, run = _random(weights, 1), substituted(problem.model)  # off any exact kink

        def at(step: float, compute: Any) -> Tensor:
            point = {
                n: (p.detach() + 1e-4 * nudge[n] + step * vector[n]).requires_grad_()
                for n, p in weights.items()
            }
            with problem.restored(), Frozen():
                found = run(point, lambda: compute(*batch.cloned((inputs, targets))))
            filled = (torch.zeros_like(weights[n]) if g is None else g for n, g in found.items())
            return torch.cat([g.to_dense().flatten().cpu() for g in filled])

        def gradient(*data: Any) -> Gradients:
            return Backward(problem)(*data)

        product = at(0, lambda *data: next(self.reference(problem, *data)))
        for step, allowed in _STEPS:
            change = (at(step, gradient) - at(-step, gradient)) / (2 * step)
            if (change - product).norm() <= allowed * product.norm():
                return True
        return False
