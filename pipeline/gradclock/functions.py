"""The methods as functions for a training loop: the same code that the studies time."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from gradclock import plugins, quantities
from gradclock.checks import builders
from gradclock.checks.builders import wrap
from gradclock.checks.verified import VerifiedMethod
from gradclock.errors import BadInput, Skipped, Unsupported, choice, unknown
from gradclock.methods import catalogue
from gradclock.methods.base import Method
from gradclock.methods.catalogue import MethodSpec
from gradclock.methods.distributed import require_local, without_ddp
from gradclock.methods.jacobian.ends import rows_of, subject
from gradclock.methods.layerwise.samples import SampleGradients, require_finite
from gradclock.methods.peers import on_an_alias
from gradclock.methods.problem import Builder, Problem
from gradclock.methods.workload import Workload, call_model
from gradclock.quantities import Quantity
from gradclock.quantities.hvp import take_vector
from gradclock.quantities.per_sample import LazyGradients
from gradclock.torch_ext import batch, layouts
from gradclock.torch_ext.layouts import weights_to_channels_last

LossFn = Callable[[Any, Any], Any] | None
Value = TypeVar("Value")
_ONE_AT_A_TIME = threading.RLock()  # checks and torch.func swap a model's tensors for a while


def _catalogue() -> tuple[dict[str, MethodSpec], Callable[[MethodSpec, str], Builder]]:
    """The methods, and what builds one. Only a project's own method files need the pipeline."""
    if (conf := plugins.local_conf()) and (conf / "method").is_dir():
        from gradclock.runner.factories.assembly import builder
        from gradclock.sweeps.config.catalogue import methods

        return methods(), builder
    return catalogue.in_order(catalogue.SHIPPED), builders.shipped


def _ordinary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _of_no_samples(problem: Problem) -> Any:
    if not (weights := problem.trainable()):
        raise Unsupported("The model has no trainable parameter. Unfreeze one.")
    losses = next(iter(weights.values())).new_zeros(0)
    return problem.per_sample.of_samples(SampleGradients(weights, {}, losses, []))


class GradientFunction(Generic[Value]):
    """Call it with `(inputs, targets)`. It follows the model, and leaves `.grad` alone.

    The model gets `*inputs` from a tuple and `**inputs` from a mapping. The loss is
    `loss_fn(output, targets)`, or with `loss_fn=None` the model's own. A call is right, or raises
    `Unsupported` with the reason. An unknown `method` raises `BadInput` at once. A result stays
    valid while it is held; `reuse_buffers` waives that, and spares a CUDA graph its copy out.
    Under `DistributedDataParallel` it is of this rank's own batch, and nothing is exchanged.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        quantity: str | Quantity,
        method: str,
        reuse_buffers: bool,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise BadInput(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
        goal = quantities.named(quantity) if isinstance(quantity, str) else quantity
        methods, self._builder = _catalogue()
        known = {n: m for n, m in methods.items() if self._offers(m, goal.name)}
        found = catalogue.find(str(method), known)
        if found is None or not self._offers(found, goal.name):
            raise unknown("method", method, known)
        self._method = found
        self._work = Workload(without_ddp(model), None, None, loss_fn)
        self._quantity, self._reuse_buffers = goal, reuse_buffers
        self._given: dict[str, Tensor] = {}
        self._inner: VerifiedMethod | None = None
        self._calls: dict[object, tuple[VerifiedMethod | None, Method]] = {}  # by autocast

    def _offers(self, method: MethodSpec, quantity: str) -> bool:
        return quantity in method.quantities and not method.is_own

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
        problem = Problem(self._work, self._quantity, dynamic=True, given=self._given)
        if dtype:
            problem.autocast, problem.autocast_dtype = device, dtype
        model, build = problem.model, self._builder(self._method, self._quantity.name)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with torch.no_grad():
                problem.forward(batch.cloned(self._work.inputs))
        if self._method.requires:
            build = partial(on_an_alias, build)
        if self._method.checks_itself:
            inner = build(problem)
        else:
            offer = [(self._method.name, build)]
            inner = VerifiedMethod(problem, lambda: offer, foreign=bool(self._method.requires))
        chooser = inner if isinstance(inner, VerifiedMethod) else None
        return chooser, wrap(self._method, problem, inner, self._reuse_buffers)

    def _call(self, inputs: Any, targets: Any, device: str, dtype: torch.dtype | None) -> Any:
        require_local(self._work.model)
        if self._quantity.per_sample:
            if not batch.batch_size(inputs, targets):
                return _of_no_samples(Problem(self._work, self._quantity))
            if any(t.requires_grad for t in batch.tensors((inputs, targets))):  # spare their .grad
                inputs, targets = batch.map_tensors(
                    lambda t: batch.as_leaf(t, t), (inputs, targets)
                )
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
                return GradientFunction.__call__(self, inputs, targets)
        tensors = batch.tensors((inputs, targets))
        if any(map(Tensor.is_inference, tensors)):
            inputs, targets = batch.map_tensors(_ordinary, (inputs, targets))
        device = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
        with _ONE_AT_A_TIME, torch.enable_grad():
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

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `loss_fn`: `loss_fn(output, targets)` gives one number. None if the model returns its own
      loss.
    - `method`: A name from docs/per-sample.md.
    - `reuse_buffers`: Lets the next call overwrite a result, which spares a CUDA graph a copy.

    >>> gradclock.per_sample(model, nn.MSELoss())(inputs, targets)["weight"][0]
    """
    return GradientFunction(model, loss_fn, "per_sample", method, reuse_buffers)


def per_sample_norm(
    model: nn.Module, loss_fn: LossFn, method: str = "auto", reuse_buffers: bool = False
) -> GradientFunction[Tensor]:
    """Returns `f(inputs, targets) -> Tensor[B]`: the L2 norms of `per_sample`, with its errors.

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `loss_fn`: `loss_fn(output, targets)` gives one number. None if the model returns its own
      loss.
    - `method`: A name from docs/per-sample.md.
    - `reuse_buffers`: Lets the next call overwrite a result, which spares a CUDA graph a copy.

    >>> gradclock.per_sample_norm(model, nn.MSELoss())(inputs, targets).argmax()
    """
    return GradientFunction(model, loss_fn, "per_sample_norm", method, reuse_buffers)


class _SampleFunction(GradientFunction[SampleGradients]):
    def _offers(self, method: MethodSpec, quantity: str) -> bool:
        """A recording can hand out only tensors."""
        return super()._offers(method, quantity) and not (method.compile or method.graph)

    def _call(self, inputs: Any, targets: Any, device: str, dtype: torch.dtype | None) -> Any:
        samples = super()._call(inputs, targets, device, dtype)
        watched = self._inner.watch.tensors if self._inner else []
        samples._outlive([*batch.tensors((inputs, targets)), *watched])
        return samples


def sample_gradients(
    model: nn.Module, loss_fn: LossFn, method: str = "auto"
) -> GradientFunction[SampleGradients]:
    """Returns `f(inputs, targets) -> SampleGradients`, raising as `per_sample`.

    Its `losses`, `norms()`, `weighted_sum(weights)`, `dot(vector)` and `dense()` all come from one
    forward pass, one backward pass and one dropout draw.

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `loss_fn`: `loss_fn(output, targets)` gives one number. None if the model returns its own
      loss.
    - `method`: A name from docs/per-sample.md.

    >>> samples = gradclock.sample_gradients(model, nn.MSELoss())(inputs, targets)
    >>> samples.weighted_sum(1 / samples.norms())["weight"]
    """
    return _SampleFunction(model, loss_fn, LazyGradients("per_sample"), method, False)


class ClippedSum(dict[str, Tensor]):
    """`{parameter name: Tensor[*shape]}`. `norms` (before clipping) and `losses` are (B,)."""

    norms: Tensor
    losses: Tensor


class _ClippingFunction(GradientFunction[ClippedSum]):
    def _call(self, inputs: Any, targets: Any, device: str, dtype: torch.dtype | None) -> Any:
        total, norms, losses = super()._call(inputs, targets, device, dtype)
        require_finite(norms)
        result = ClippedSum(total)
        result.norms, result.losses = norms, losses
        return result


def clipped_sum(
    model: nn.Module,
    loss_fn: LossFn,
    max_norm: float = 1.0,
    method: str = "auto",
    reuse_buffers: bool = False,
) -> GradientFunction[ClippedSum]:
    """Returns `f(inputs, targets) -> ClippedSum`: the sum of the clipped gradients.

    Gradient i counts min(1, max_norm / norm i) times, and no noise is added. `f` raises as
    `per_sample`, and also if a gradient is not finite. A `max_norm` not above 0 is BadInput.

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `loss_fn`: `loss_fn(output, targets)` gives one number. None if the model returns its own
      loss.
    - `max_norm`: The longest that one sample's gradient may be, above 0.
    - `method`: A name from docs/per-sample.md.
    - `reuse_buffers`: Lets the next call overwrite a result, which spares a CUDA graph a copy.

    >>> total = gradclock.clipped_sum(model, nn.MSELoss(), max_norm=1.0)(inputs, targets)
    >>> total["weight"], total.norms, total.losses
    """
    goal = quantities.named("clipped_sum", {"max_norm": max_norm})
    return _ClippingFunction(model, loss_fn, goal, method, reuse_buffers)


def gradient(
    model: nn.Module, loss_fn: LossFn, method: str = "autograd", reuse_buffers: bool = False
) -> GradientFunction[dict[str, Tensor | None]]:
    """Returns `f(inputs, targets) -> {parameter name: Tensor[*shape]}`, None for an unused one.

    `f` raises Unsupported if the method cannot run the model. See `GradientFunction`.

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `loss_fn`: `loss_fn(output, targets)` gives one number. None if the model returns its own
      loss.
    - `method`: A name from docs/settings.md.
    - `reuse_buffers`: Lets the next call overwrite a result, which spares a CUDA graph a copy.

    >>> gradclock.gradient(model, nn.MSELoss(), "func")(inputs, targets)["weight"]
    """
    return GradientFunction(model, loss_fn, "gradient", method, reuse_buffers)


def input_gradient(
    model: nn.Module, loss_fn: LossFn, method: str = "autograd", reuse_buffers: bool = False
) -> GradientFunction[dict[str, Tensor | None]]:
    """Returns `f(inputs, targets) -> {"input 0": Tensor[*its shape], ...}`, raising as `gradient`.

    It is for the inputs that require grad, or if none does, all floating-point ones.

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `loss_fn`: `loss_fn(output, targets)` gives one number. None if the model returns its own
      loss.
    - `method`: A name from docs/settings.md.
    - `reuse_buffers`: Lets the next call overwrite a result, which spares a CUDA graph a copy.

    >>> gradclock.input_gradient(model, nn.MSELoss())(inputs, targets)["input 0"]
    """
    return GradientFunction(model, loss_fn, "input_gradient", method, reuse_buffers)


class HvpFunction(GradientFunction[dict[str, Tensor]]):
    """Call it with `(inputs, targets, vector)`. See `GradientFunction`."""

    def __call__(self, inputs: Any, targets: Any = None, vector: Any = None) -> dict[str, Tensor]:
        with _ONE_AT_A_TIME, torch.inference_mode(False):
            take_vector(self._work.model, vector, self._given)
            return super().__call__(inputs, targets)


def hvp(
    model: nn.Module, loss_fn: LossFn, method: str = "auto", reuse_buffers: bool = False
) -> HvpFunction:
    """Returns `f(inputs, targets, vector) -> {parameter name: Tensor[*shape]}`.

    That is the Hessian of the batch's loss, by the trainable parameters, times `vector`, which has
    the same names and shapes. A `vector` that does not is BadInput. `f` raises Unsupported if the
    model has no second derivative. While the batch and the model stay the same, as in conjugate
    gradients, `auto` and `double_backward` keep the graph, and repeat only the last pass.

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `loss_fn`: `loss_fn(output, targets)` gives one number. None if the model returns its own
      loss.
    - `method`: A name from docs/second-order.md.
    - `reuse_buffers`: Lets the next call overwrite a result, which spares a CUDA graph a copy.

    >>> vector = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    >>> gradclock.hvp(model, nn.MSELoss())(inputs, targets, vector)["weight"]
    """
    return HvpFunction(model, loss_fn, "hvp", method, reuse_buffers)


class _JacobianFunction(GradientFunction[Tensor]):
    def _call(self, inputs: Any, targets: Any, device: str, dtype: torch.dtype | None) -> Any:
        x = subject(inputs)
        if len(x):
            return super()._call(inputs, None, device, dtype)
        with torch.no_grad():
            output = rows_of(call_model(self._work.model, inputs), 0)
        return x.new_zeros(*output.shape, *x.shape[1:])


def jacobian(
    model: nn.Module, method: str = "auto", reuse_buffers: bool = False
) -> GradientFunction[Tensor]:
    """Returns `f(inputs) -> Tensor[B, *output shape, *input shape]`.

    Row i is the derivative of sample i's output by its input. Of several inputs it is by the one
    that requires grad, or else the one of floating point. `f` raises Unsupported if samples affect
    each other. `auto` goes forward or in reverse, whichever the shapes favour.

    - `model`: Any `nn.Module`. It is not changed, and each call uses its current weights.
    - `method`: A name from docs/second-order.md.
    - `reuse_buffers`: Lets the next call overwrite a result, which spares a CUDA graph a copy.

    >>> gradclock.jacobian(model)(inputs)[0]
    """
    return _JacobianFunction(model, None, "jacobian", method, reuse_buffers)


def arrange(
    model: nn.Module, inputs: Any, targets: Any = None, layout: str = "as_built"
) -> tuple[Any, Any]:
    """Returns `(inputs, targets)` on the model's device, in the layout that a run timed.

    `channels_last` also converts the weights, in place. An unknown layout is BadInput.

    - `model`: The `nn.Module` whose device is used.
    - `inputs`: A tensor, or tuples, dicts and dataclasses of them.
    - `targets`: The same, or None.
    - `layout`: `as_built`, `contiguous`, `permuted`, `strided` or `channels_last`.

    >>> inputs, targets = gradclock.arrange(model, inputs, targets, "contiguous")
    """
    layout = choice(["as_built", *layouts.LAYOUTS])("layout", layout)
    if layout == "channels_last":
        weights_to_channels_last(model)
    data = inputs, targets
    if (weight := next(model.parameters(), None)) is not None:
        data = batch.map_tensors(lambda tensor: batch.moved(tensor, weight.device), data)
    return layouts.arranged(layout, *data)
