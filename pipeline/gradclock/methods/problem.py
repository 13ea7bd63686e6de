"""What a method is asked to compute."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from torch import Tensor, nn

from gradclock import devices
from gradclock.errors import Unsupported
from gradclock.methods.snapshot import State, generator_states, guarding
from gradclock.methods.watch import Sight, Watch
from gradclock.methods.workload import Workload, call_model, loss_of
from gradclock.torch_ext import batch
from gradclock.torch_ext.recurrent import differentiable_in_eval, is_on_cudnn

if TYPE_CHECKING:
    from gradclock.methods.sample_goal import SampleGoal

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


@dataclass(frozen=True)
class Goal:
    """What methods may ask of the quantity that they compute. `Quantity` adds the reference."""

    name: str
    noun: ClassVar = "gradient"  # what a message calls the result
    baseline: ClassVar = "backward"  # the method that runs wherever plain autograd does
    per_sample: ClassVar = False  # whether it needs samples that do not affect each other
    of_inputs: ClassVar = False  # whether it differentiates by the inputs
    trains: ClassVar = False  # whether a call fetches its own batches, and changes the weights

    def loss_of(self, problem: "Problem", output: Any, targets: Any) -> Any:
        """The number whose plain gradient shows that the workload can be differentiated."""
        return loss_of(output, targets, problem.work.loss_fn)

    def arguments(self, problem: "Problem") -> tuple[Any, ...]:
        """See `Problem.arguments`."""
        return ()

    def leaves(self, problem: "Problem") -> Callable[..., tuple[Any, ...]]:
        """See `Problem.leaves`."""
        parameters = problem.trainable()
        return lambda *data: (*data, parameters)

    def bind(self, point: Gradients, inputs: Any, targets: Any) -> tuple[Gradients, Any, Any]:
        """The weights and the batch that put the loss at `point`, which is named as the leaves."""
        return point, inputs, targets


@dataclass
class Problem:
    """A workload, and the quantity that is wanted of it."""

    work: Workload
    goal: Goal
    autocast: str = ""  # the device type on which the forward pass runs in `autocast_dtype`
    batch_size: int = 0  # these two serve `step` and `epoch`, which fetch their own batches
    place: Callable[[Any, Any], tuple[Any, Any]] = lambda inputs, targets: (inputs, targets)
    autocast_dtype: torch.dtype = torch.bfloat16
    dynamic: bool = False  # whether each call may bring another batch, as in a training loop
    is_in_check: bool = False  # whether its results are being held to those of each sample alone
    # Until the model or the loss changes. A call that adds a key is checked, and made again.
    cache: dict[Any, Any] = field(default_factory=dict)
    # Of the numbers in the model's arithmetic: the power of the batch's size that each holds.
    powers: dict[Any, int] = field(default_factory=dict)
    first_values: dict[Any, Any] = field(default_factory=dict)  # of those that are tensors
    # The numbers, batch sizes and shapes with which samples have been tried alone.
    tried: set[Any] = field(default_factory=set)
    # The position and rank of the batch's tensors that the samples share, whatever their length.
    shared: set[tuple[int, int]] = field(default_factory=set)
    # The latest of `current_watch`, as starting one takes long. Copies of the problem share it.
    watches: list[Watch] = field(default_factory=list)
    # The states that followed passes saved as they first changed the model, oldest first.
    earlier: list[State] = field(default_factory=list)
    # What `arguments` is made of. A recording reads these tensors where they lie.
    given: dict[str, Tensor] = field(default_factory=dict)

    @property
    def model(self) -> nn.Module:
        return self.work.model

    @property
    def data(self) -> tuple[Any, Any]:
        return self.work.inputs, self.work.targets

    @property
    def quantity(self) -> str:
        return self.goal.name

    @property
    def per_sample(self) -> "SampleGoal":
        """The goal, for a method that serves only such quantities."""
        return cast("SampleGoal", self.goal)

    def trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def with_rows(self, data: Any, size: int) -> list[Tensor]:
        """The batch's tensors that have a row for each sample."""
        placed = enumerate(batch.tensors(data))
        return batch.batched([t for i, t in placed if (i, t.dim()) not in self.shared], size)

    def forward(self, inputs: Any) -> Any:
        return self.cast(call_model, self.work.model, inputs)

    def loss_from(self, output: Any, targets: Any) -> Tensor:
        loss = self.cast(self.goal.loss_of, self, output, targets)
        if isinstance(loss, Tensor) and loss.dim() and loss.numel() != 1:
            raise Unsupported(
                f"The loss has shape {tuple(loss.shape)}, and must be one number. Return its mean "
                "or its sum, as with reduction='mean'."
            )
        return loss.squeeze() if loss.dim() else loss

    def loss(self, inputs: Any, targets: Any) -> Tensor:
        return self.loss_from(self.forward(inputs), targets)

    def root(self, forward: Callable[..., Tensor], *args: Any) -> Tensor:
        """For `explain` to see: a forward pass that ends in another tensor than the loss."""
        return forward(*args)

    @cached_property
    def _recurrent_layers(self) -> list[nn.RNNBase]:
        parts = [part for part in (self.model, self.work.loss_fn) if isinstance(part, nn.Module)]
        return [m for part in parts for m in part.modules() if isinstance(m, nn.RNNBase)]

    def cast(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a part of the forward pass, in this problem's precision."""
        if self._recurrent_layers and any(map(is_on_cudnn, self._recurrent_layers)):
            function = differentiable_in_eval()(function)
        if not self.autocast:
            return function(*args)
        with torch.autocast(self.autocast, self.autocast_dtype, cache_enabled=False):
            return function(*args)

    def leaves(self) -> Callable[..., tuple[Any, ...]]:
        """Returns `f(inputs, *rest) -> (inputs, *rest, the tensors to differentiate by)`.

        Call the model with what it returns. Pass the targets too, as one may also be an input.
        """
        return self.goal.leaves(self)

    def arguments(self) -> tuple[Any, ...]:
        """What the quantity takes beside the batch, such as a vector."""
        return self.goal.arguments(self)

    def in_float64(self, function: Callable[..., Any], inputs: Any, targets: Any) -> Any:
        """`function(problem, inputs, targets)` on float64 copies, the model left untouched."""
        loss_fn = self.work.loss_fn
        parts = {"model": self.model} | (
            {"loss": loss_fn} if isinstance(loss_fn, nn.Module) else {}
        )
        both = nn.ModuleDict(parts)
        wide = {n: batch.widen(t) for n, t in (*both.named_parameters(), *both.named_buffers())}
        data = batch.map_tensors(batch.widen, (inputs, targets))
        problem = replace(self, autocast="", given=batch.map_tensors(batch.widen, self.given))
        problem.watches = []  # or the copies would be kept
        return substituted(both)(wide, lambda: function(problem, *data))

    def watch(self, sight: Sight = Sight.OBJECTS) -> Watch:
        return Watch([self.model, self.work.loss_fn], sight)

    def current_watch(self) -> Watch:
        """One that starts from the model as it is now. The latest serves while nothing changed."""
        if not any(w.roots[0] is self.model and w.is_untouched() for w in self.watches):
            self.watches[:] = [self.watch().start()]
        return self.watches[0]

    def state(self) -> State:
        """The model's state now."""
        return State(self.current_watch(), self.model.buffers())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """For trial calls, in full precision. It puts back the state, the grads and the seeds."""
        state = self.state()
        if self.dynamic and (iterators := state.watch.iterators):
            raise Unsupported(
                f"The model or its loss reads an iterator ({type(iterators[0]).__name__}), which a "
                "trial pass would move on for good. Keep its place in a number or a buffer."
            )
        seeds = generator_states(state.watch)
        grads = [(t, t.grad) for t in state.watch.tensors if isinstance(t, nn.Parameter)]
        for tensor, _ in grads:
            tensor.grad = None
        used = devices.holding(state.watch.tensors)
        with devices.keeping_random_state(used), devices.full_precision(used):
            try:
                with guarding(state):
                    yield
            finally:
                state.restore()
                for tensor, grad in grads:
                    tensor.grad = grad
                for set_state, seed in seeds:
                    set_state(seed)


Builder = Callable[[Problem], Call]
