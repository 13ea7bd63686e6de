"""The Hessian of the batch's loss by the trainable weights, times a vector: `{name: Tensor}`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradclock.errors import BadInput, Unsupported, name_of
from gradclock.methods.hvp import twice_differentiable
from gradclock.methods.kernels import PlainKernels, differentiates
from gradclock.methods.problem import Call, Gradients, Problem, substituted
from gradclock.methods.reverse import Autograd, Backward, few_that_run, hand_written, muted
from gradclock.methods.sample_goal import filled
from gradclock.quantities import Quantity
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import gradient_hooks
from gradclock.torch_ext.randomness import ConstantDraws

# A step, and how far its finite difference may be off. The small ones slip between a ReLU's kinks;
# the large ones are for a model that rounds to float32 on the way.
_STEPS = (1e-7, 1e-4), (1e-9, 1e-3), (1e-3, 5e-3), (1e-4, 1e-2), (1e-2, 1e-2)
_LEAST_HIDDEN = 1e-6  # of the product: a term that a small gate hides now will grow in training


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


class _Detaching(TorchFunctionMode):
    """Notices the model taking for a constant what depends on its weights."""

    seen = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(t.requires_grad for t in batch.tensors(args)):
            is_cut = (
                isinstance(result, Tensor | float) and not torch.as_tensor(result).requires_grad
            )
            reads = name_of(func) in ("detach", "__get__", "item", "__float__")  # `.data` is a get
            self.seen |= not torch.is_grad_enabled() or (reads and is_cut)
        return result


def _survey(problem: Problem, inputs: Any, targets: Any) -> tuple[set[str], bool]:
    """The model's hand-written backwards, and whether it detaches."""
    with problem.restored(), _Detaching() as detaching:
        loss = problem.loss(*batch.cloned((inputs, targets)))
    return hand_written(loss), detaching.seen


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
        """Autograd silently drops what a kernel or a hand-written backward hides from it."""
        custom, detaches = _survey(problem, inputs, targets)
        if "CheckpointFunction" in custom:
            raise Unsupported(
                "A reentrant checkpoint has no second derivative. Pass use_reentrant=False."
            )
        few = few_that_run(problem, inputs, targets)
        if custom and _survey(problem, *few)[0] != custom:
            few = inputs, targets
        try:
            matches = partial(self._matches_differences, strict=bool(custom))
            first, second = problem.in_float64(matches, *few)
        except Unsupported:
            raise
        except (RuntimeError, TypeError):  # it has no float64, and so a miss proves little
            first, second = False, self._matches_differences(problem, *few)[1]
        if second:
            return []
        differs = "Autograd's second derivative is not what finite differences give"
        if custom:
            raise Unsupported(
                f"{differs}, and the model has a hand-written backward: "
                f"{', '.join(sorted(custom)[:3])}. Write that in differentiable operators of its "
                "saved inputs and outputs, and test it with torch.autograd.gradgradcheck."
            )
        if first and not detaches:
            raise Unsupported(
                f"{differs}, though its first is. Find the operator at fault with "
                "torch.autograd.gradgradcheck, and write it out."
            )
        return [
            "Finite differences did not confirm autograd's product. That is to be expected where "
            "the model detaches a tensor, or cannot run in float64."
        ]

    def _matches_differences(
        self, problem: Problem, inputs: Any, targets: Any, strict: bool = False
    ) -> tuple[bool, bool]:
        """Whether autograd's first derivative does, and its second.

        With `strict` a small miss counts too, if two steps agree on it.
        """
        weights, [vector] = problem.trainable(), problem.arguments()
        nudge, run = _random(weights, 1), substituted(problem.model)  # off any exact kink

        def at(step: float, compute: Call) -> Any:
            point = {
                n: (p.detach() + 1e-4 * nudge[n] + step * vector[n]).requires_grad_()
                for n, p in weights.items()
            }
            with problem.restored(), ConstantDraws():
                return run(point, lambda: compute(*batch.cloned((inputs, targets))))

        def flat(found: Gradients) -> Tensor:
            return torch.cat(
                [g.to_dense().flatten().cpu() for g in filled(found, weights).values()]
            )

        def gradient(*data: Any) -> Tensor:
            return flat(Backward(problem)(*data))

        def difference(step: float, of: Call) -> Tensor:
            return (at(step, of) - at(-step, of)) / (2 * step)

        def matches(derivative: Tensor, of: Call) -> bool:
            return any(
                (difference(step, of) - derivative).norm() <= allowed * derivative.norm()
                for step, allowed in _STEPS
            )

        def surely_misses(product: Tensor) -> bool:
            one, other = difference(1e-6, gradient), difference(1e-7, gradient)
            doubt = 10 * (one - other).norm() + _LEAST_HIDDEN * product.norm()
            return bool((one - product).norm() > doubt)

        product = at(0, lambda *data: flat(next(self.reference(problem, *data))))
        if matches(product, gradient):
            return True, not (strict and surely_misses(product))
        slope = at(0, gradient) @ flat(vector)
        return matches(slope, lambda *data: problem.loss(*data).detach().cpu()), False
