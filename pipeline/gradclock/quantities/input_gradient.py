"""The batch's gradient by its inputs: `{"input 0": Tensor, ...}`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradclock.methods.problem import Gradients, Problem
from gradclock.quantities import Quantity
from gradclock.torch_ext import batch


def _fresh_leaves(inputs: Any, *rest: Any) -> tuple[Any, ...]:
    if isinstance(inputs, Tensor) and all(t is not inputs for t in batch.tensors(rest)):
        leaf = inputs.detach().requires_grad_()
        return leaf, *rest, {"input 0": leaf}
    found = batch.tensors(inputs)
    old = {f"input {i}": found[i] for i in batch.differentiable(inputs)}
    new = batch.map_tensors(lambda t: t.detach().requires_grad_(), old)
    return *batch.replaced((inputs, *rest), old.values(), new.values()), new


class InputGradient(Quantity):
    of_inputs = True
    needs = "a floating-point input", "Use quantity=gradient, or pass real-valued inputs"
    compared_as = "input_gradient"

    def leaves(self, problem: Problem) -> Callable[..., tuple[Any, ...]]:
        return _fresh_leaves

    def bind(self, point: Gradients, inputs: Any, targets: Any) -> tuple[Gradients, Any, Any]:
        found = batch.tensors(inputs)
        old = (found[int(name.removeprefix("input "))] for name in point)
        inputs, targets = batch.replaced((inputs, targets), old, point.values())
        return {}, inputs, targets
