"""What a method is asked to compute."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.torch_private import own_modules, own_parameters
from gradclock.workloads import batch
from gradclock.workloads.contract import Workload, call_model, loss_of

Call = Callable[[Any, Any], Any]
Gradients = dict[str, Any]  # by name; None where the loss does not depend on that tensor


class _Within(nn.Module):
    """Runs any function as a forward, so that `functional_call` covers the loss as well."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def substituted(model: nn.Module) -> Callable[[Mapping[str, Tensor], Callable[[], Any]], Any]:
    """Returns `run(tensors, function)`, which calls `function` with the model's tensors swapped."""
    within = _Within(model)

    def run(tensors: Mapping[str, Tensor], function: Callable[[], Any]) -> Any:
        named = {f"model.{name}": tensor for name, tensor in tensors.items()}
        return torch.func.functional_call(within, named, (function,))

    return run


@dataclass
class Problem:
    work: Workload
    quantity: str = "gradient"
    autocast: str = ""  # the device type on which the forward pass runs in bfloat16
    batch_size: int = 0  # these two serve `step` and `epoch`, which fetch their own batches
    place: Callable[[Any, Any], tuple[Any, Any]] = lambda inputs, targets: (inputs, targets)

    @property
    def model(self) -> nn.Module:
        return self.work.model

    def trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def forward(self, inputs: Any) -> Any:
        return self.cast(call_model, self.work.model, inputs)

    def loss_from(self, output: Any, targets: Any) -> Tensor:
        loss = self.cast(loss_of, output, targets, self.work.loss_fn)
        return loss.squeeze() if loss.dim() else loss

    def loss(self, inputs: Any, targets: Any) -> Tensor:
        return self.loss_from(self.forward(inputs), targets)

    def cast(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.autocast:
            return function(*args)
        with torch.autocast(self.autocast, torch.bfloat16, cache_enabled=False):
            return function(*args)

    def leaves(self) -> Callable[[Any], tuple[Any, dict[str, Tensor]]]:
        """Returns a function from inputs to (inputs to call with, tensors to differentiate by)."""
        if self.quantity != "input_gradient":
            parameters = self.trainable()
            return lambda inputs: (inputs, parameters)

        def fresh_leaves(inputs: Any) -> tuple[Any, dict[str, Tensor]]:
            if isinstance(inputs, Tensor):
                leaf = inputs.detach().requires_grad_()
                return leaf, {"input 0": leaf}
            found = batch.tensors(inputs)
            wanted = {}
            for i in batch.differentiable(inputs):
                wanted[f"input {i}"] = found[i] = found[i].detach().requires_grad_()
            return batch.refill(inputs, found), wanted

        return fresh_leaves


class Watch:
    """Notices what makes a plan stale: a change of mode, of layers or of parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules: list[nn.Module] = []
        self.seen: list[Any] | None = None

    def _look(self) -> list[Any]:
        facts: list[Any] = []
        for module in self.modules:
            facts += module.training, *own_modules(module).values()
            for p in own_parameters(module).values():
                if p is not None:
                    facts += id(p), p.requires_grad, p.data_ptr()
        return facts

    def changed(self) -> bool:
        if self._look() == self.seen:
            return False
        self.modules = list(self.model.modules())
        self.seen = self._look()
        return True
