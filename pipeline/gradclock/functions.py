"""The methods as functions for a training loop: the same code that the studies time."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from gradclock import quantities
from gradclock.config import catalogue, values
from gradclock.core.cases import LAYOUTS
from gradclock.errors import BadInput, Skipped, Unsupported
from gradclock.methods.assembly import builder, wrap
from gradclock.methods.base import Method
from gradclock.methods.peers import on_an_alias
from gradclock.methods.problem import Problem
from gradclock.verify.functions import VerifiedMethod
from gradclock.workloads import batch, layouts
from gradclock.workloads.contract import Workload
from gradclock.workloads.fixes import weights_to_channels_last

LossFn = Callable[[Any, Any], Any] | None
Value = TypeVar("Value")


def _ordinary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


class GradientFunction(Generic[Value]):
    """Call it with `(inputs, targets)`. It follows the model, and leaves `.grad` alone.

    The model gets `*inputs` from a tuple and `**inputs` from a mapping. The loss is
    `loss_fn(output, targets)`, or with `loss_fn=None` the model's own. A call is right, or raises
    `Unsupported` with the reason. An unknown `method` raises `BadInput` at once. A result stays
    valid while it is held; `reuse_buffers` waives that, and spares a CUDA graph its copy out.
    """

    def __init__(
        self, model: nn.Module, loss_fn: LossFn, quantity: str, method: str, reuse_buffers: bool
    ) -> None:
        if not isinstance(model, nn.Module):
            raise BadInput(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
        known = {
            n: m for n, m in catalogue.methods().items() if quantity in m.quantities and m.target
        }
        self._method = known[values.choice(known)("method", method)]
        self._work = Workload(model, None, None, loss_fn)
        self._quantity, self._reuse_buffers = quantities.named(quantity), reuse_buffers
        self._inner: VerifiedMethod | None = None
        self._calls: dict[object, tuple[VerifiedMethod | None, Method]] = {}  # by autocast

    @property
    def method(self) -> str:
        """The method in use. `auto` chooses on its first call."""
        name = self._method.name
        return self._inner.method if self._inner and name == "auto" else name

    @property
    def refusals(self) -> dict[str, str]:
        """Why `auto` passed over each faster method."""
        return dict(self._inner.refusals) if self._inner else {}

    def _build(
        self, device: str, dtype: torch.dtype | None
    ) -> tuple[VerifiedMethod | None, Method]:
        problem = Problem(self._work, self._quantity, varying=True)
        if dtype:
            problem.autocast, problem.autocast_dtype = device, dtype
        model, build = problem.model, builder(self._method)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with torch.no_grad():
                problem.forward(batch.cloned(self._work.inputs))
        if self._method.requires:
            build = partial(on_an_alias, build)
        if self._method.checks_itself:
            inner = build(problem)
        else:
            inner = VerifiedMethod(problem, lambda: [(self._method.name, build)])
        chooser = inner if isinstance(inner, VerifiedMethod) else None
        return chooser, wrap(self._method, problem, inner, self._reuse_buffers)

    def _call(self, inputs: Any, targets: Any, device: str, dtype: torch.dtype | None) -> Any:
        self._work.inputs, self._work.targets = inputs, targets
        try:
            if (device, dtype) not in self._calls:
                self._calls[device, dtype] = self._build(device, dtype)
            self._inner, call = self._calls[device, dtype]
            return call(inputs, targets)
        except Skipped as error:
            raise Unsupported(str(error)) from None
        finally:
            self._work.inputs = self._work.targets = None

    def __call__(self, inputs: Any, targets: Any = None) -> Value:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self(inputs, targets)
        tensors = batch.tensors((inputs, targets))
        if any(map(Tensor.is_inference, tensors)):
            inputs, targets = batch.map_tensors(_ordinary, (inputs, targets))
        device = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
        with torch.enable_grad():
            if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
                return self._call(inputs, targets, device, None)
            dtype = torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):  # it is for the forward pass alone
                return self._call(inputs, targets, device, dtype)


def per_sample(
    model: nn.Module, loss_fn: LossFn, method: str = "auto", reuse_buffers: bool = False
) -> GradientFunction[dict[str, Tensor]]:
    """Returns `f(inputs, targets) -> {parameter name: Tensor[B, *shape]}`.

    Row i is the gradient of the loss on a batch that holds sample i alone. `f` raises Unsupported
    if samples affect each other, or the method cannot run the model. See `GradientFunction`.

    >>> gradclock.per_sample(model, nn.MSELoss())(inputs, targets)["weight"][0]
    """
    return GradientFunction(model, loss_fn, "per_sample", method, reuse_buffers)


def per_sample_norm(
    model: nn.Module, loss_fn: LossFn, method: str = "auto", reuse_buffers: bool = False
) -> GradientFunction[Tensor]:
    """Returns `f(inputs, targets) -> Tensor[B]`: the L2 norms of `per_sample`, with its errors.

    >>> gradclock.per_sample_norm(model, nn.MSELoss())(inputs, targets).argmax()
    """
    return GradientFunction(model, loss_fn, "per_sample_norm", method, reuse_buffers)


def gradient(
    model: nn.Module, loss_fn: LossFn, method: str = "autograd", reuse_buffers: bool = False
) -> GradientFunction[dict[str, Tensor | None]]:
    """Returns `f(inputs, targets) -> {parameter name: Tensor[*shape]}`, None for an unused one.

    `f` raises Unsupported if the method cannot run the model. See `GradientFunction`.

    >>> gradclock.gradient(model, nn.MSELoss(), "func")(inputs, targets)["weight"]
    """
    return GradientFunction(model, loss_fn, "gradient", method, reuse_buffers)


def input_gradient(
    model: nn.Module, loss_fn: LossFn, method: str = "autograd", reuse_buffers: bool = False
) -> GradientFunction[dict[str, Tensor | None]]:
    """Returns `f(inputs, targets) -> {"input 0": Tensor[*its shape], ...}`, raising as `gradient`.

    It is for the inputs that require grad, or if none does, all floating-point ones.

    >>> gradclock.input_gradient(model, nn.MSELoss())(inputs, targets)["input 0"]
    """
    return GradientFunction(model, loss_fn, "input_gradient", method, reuse_buffers)


def arrange(
    model: nn.Module, inputs: Any, targets: Any = None, layout: str = "as_built"
) -> tuple[Any, Any]:
    """Returns `(inputs, targets)` on the model's device, in the layout that a run timed.

    `channels_last` also converts the weights, in place. An unknown layout is BadInput.

    >>> inputs, targets = gradclock.arrange(model, inputs, targets, "contiguous")
    """
    layout = values.choice(LAYOUTS)("layout", layout)
    if layout == "channels_last":
        weights_to_channels_last(model)
    data = inputs, targets
    if (weight := next(model.parameters(), None)) is not None:
        data = batch.map_tensors(lambda tensor: batch.moved(tensor, weight.device), data)
    return layouts.arranged(layout, *data)
