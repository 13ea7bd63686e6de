"""What a factory returns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass
class Workload:
    """A model, a batch and a loss.

    `methods` are hand-written gradients, each called as `method(model, inputs, targets)`.
    `step` and `epoch` call `optimizer(parameters)` and `loader(batch_size)`.

    >>> gradclock.Workload(model, inputs, targets, nn.MSELoss(), optimizer=torch.optim.Adam)
    """

    model: nn.Module
    inputs: Any
    targets: Any = None
    loss_fn: Callable[[Any, Any], Any] | None = None
    methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    optimizer: Callable[[Any], Any] | None = None
    loader: Callable[[int], Iterable[Any]] | None = None


def call_model(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, tuple):
        return model(*inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(inputs)


def loss_of(output: Any, targets: Any, loss_fn: Callable[[Any, Any], Any] | None) -> Any:
    if loss_fn is not None:
        return loss_fn(output, targets)
    if isinstance(output, Mapping) and "loss" in output:
        return output["loss"]
    return getattr(output, "loss", output)
