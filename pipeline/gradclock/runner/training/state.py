"""The tensors that training changes: weights, buffers, and averages of the weights."""

from collections import defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from gradclock.runner.training import counters, kept, limits
from gradclock.runner.training.variables import (
    EARLY_STOPPING,
    BestScore,
    LibraryLimit,
    Variable,
    search,
    user_frames,
    user_scopes,
)
from gradclock.torch_ext import private

Key = TypeVar("Key")
Values = NDArray[Any]  # a tensor's elements in their logical order, whatever its layout
SAMPLED = 4096  # elements of a tensor that is watched and not trained
_LEAST_COSINE = 0.9  # between a weight and what may be its average
_LEAST_ELEMENTS = 4  # fewer are aligned by chance
_EARLY = 4  # searches. After them, weight decay may have aligned a momentum with its weight.
_NEAR = 0.2  # of a weight's size. What stays this near is surely its average, or else its copy.
_COUNT = "num_batches_tracked"  # where BatchNorm uses it, it shows in the statistics


def stride(count: int, most: int) -> int:
    """The step that takes about `most` of so many elements. An odd one meets every column."""
    return 1 + 2 * (count // (2 * most))


def values_of(tensor: Tensor, most: int | None = None) -> Values:
    """A flat copy on the host. With `most`, only about that many evenly spaced elements."""
    flat = tensor.detach().to_dense()
    flat = (torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat).reshape(-1)
    if most:
        flat = flat[:: stride(len(flat), most)]
    kind = torch.float64 if flat.dtype == torch.float64 else torch.float32
    return flat.to("cpu", kind, copy=True).numpy()


def shaped_like(tensor: Tensor, values: Values) -> Tensor:
    """The reverse of `values_of`, as a dense tensor."""
    flat = torch.from_numpy(values)
    flat = torch.view_as_complex(flat.view(-1, 2)) if tensor.is_complex() else flat
    return flat.view(tensor.shape).to(tensor.dtype).to(tensor.device)


def norm(values: Values, minus: Values | None = None) -> float:
    difference = torch.from_numpy(values if minus is None else values - minus)
    return float(torch.linalg.vector_norm(difference, dtype=torch.float64))


def has_values(tensor: Tensor) -> bool:
    is_odd = nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized
    return (
        not (is_odd or tensor.is_nested) and tensor.layout == torch.strided and tensor.numel() > 0
    )


def _with_values(found: Iterable[tuple[Key, object]]) -> list[tuple[Key, Tensor]]:
    """Of a sharded tensor, this rank's part."""
    tensors = ((key, private.local_part(t)) for key, t in found if isinstance(t, Tensor))
    return [(key, tensor) for key, tensor in tensors if has_values(tensor)]


def is_aligned(own: Values, other: Values) -> bool:
    is_sized = len(own) == len(other) >= _LEAST_ELEMENTS
    return is_sized and bool((own * other).sum() > _LEAST_COSINE * norm(own) * norm(other))


def _likeness(tensor: Tensor, weights: list[Tensor]) -> tuple[bool, bool]:
    """Whether it points the way of a weight, or of all laid end to end, and whether it is near."""
    others = [weight for weight in weights if weight.numel() == tensor.numel()]
    if tensor.numel() == sum(weight.numel() for weight in weights):
        others.append(torch.cat([weight.detach().reshape(-1).cpu() for weight in weights]))
    own = values_of(tensor, SAMPLED)
    samples = [values_of(other, SAMPLED) for other in others]
    samples = [other for other in samples if len(other) == len(own) >= _LEAST_ELEMENTS]
    return (
        any(is_aligned(own, other) for other in samples),
        any(norm(own, other) < _NEAR * norm(other) for other in samples),
    )


class State:
    """Finds these tensors now and then, and looks them up at each update."""

    def __init__(self) -> None:
        self.models: dict[str, nn.Module] = {}  # for those that the user's code has no name for
        self.variables: dict[str, Variable] = {}
        self.unwatched: set[str] = set()  # of a weight's size, but like no weight
        self.schedulers: dict[LRScheduler, str] = {}  # each with its name
        self.near: set[str] = set()  # to a weight, at the latest search
        self.searches = 0
        self.numbers: list[Variable] = []  # and lists
        self.best_scores: list[Variable] = []
        self.first_values: dict[Variable, float] = {}  # of the numbers that may be settings
        self.library_limits: dict[str, object] = {}
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        self._frames: list[FrameType] = []  # they keep their variables once they have returned

    def note_model(self, number: int, model: nn.Module) -> None:
        self.models[f"model{number + 1}" if number else "model"] = model

    def find(self, trained: Iterable[Tensor]) -> None:
        """Search the user's variables. `trained` are the tensors that are being updated."""
        found = search(scopes := user_scopes(self.models))
        self.numbers = counters.among(found)
        self.best_scores = [variable for variable, value in found if isinstance(value, BestScore)]
        if not self.searches:
            self.first_values = limits.as_typed(found)
        self.library_limits = {EARLY_STOPPING: "absent"}
        self.library_limits |= (value for _, value in found if isinstance(value, LibraryLimit))
        for variable, scheduler in (pair for pair in found if isinstance(pair[1], LRScheduler)):
            self.schedulers.setdefault(scheduler, variable.name)
        tensors = _with_values(found)
        weights = [t for v, t in tensors if t.requires_grad and t.is_leaf and v.path]
        weights = weights or list(trained)
        sizes = {weight.numel() for weight in weights} | {sum(w.numel() for w in weights)}
        known = {t.data_ptr() for v, t in tensors if v.is_registered or t.requires_grad}
        kept.note_aliases(scopes, tensors, known)
        groups: dict[object, dict[Variable, tuple[bool, bool]]] = defaultdict(dict)
        for variable, tensor in tensors:
            if variable.is_registered or (tensor.requires_grad and tensor.is_leaf):
                self.variables[variable.name] = variable
                is_input = not variable.path  # perhaps, as for a gradient penalty
                if is_input or variable.last_name == _COUNT:
                    self.unwatched.add(variable.name)
            elif tensor.numel() in sizes and tensor.data_ptr() not in known:
                holder = variable.root, variable.path[:-1]
                groups[holder][variable] = _likeness(tensor, weights)
        self.near, self.searches = set(), self.searches + 1
        for group in groups.values():
            self._note_averages(group)

    def _note_averages(self, group: dict[Variable, tuple[bool, bool]]) -> None:
        """One tensor may be like a weight by chance, so most of those in its container must be."""
        is_early = self.searches <= _EARLY or all(v.name not in self.variables for v in group)
        alike = [is_near or (aligned and is_early) for aligned, is_near in group.values()]
        are_averages = 2 * sum(alike) >= len(group)
        for variable, (aligned, is_near) in group.items():
            name = variable.name
            if aligned and are_averages:
                self.unwatched.discard(name)
            elif name not in self.variables:
                self.unwatched.add(name)
            if is_near:
                self.near.add(name)
            self.variables[name] = variable

    def _look_up(self) -> dict[str, Tensor]:
        scopes = user_scopes(self.models, self._frames)
        found = ((name, variable.value(scopes)) for name, variable in self.variables.items())
        return dict(_with_values(found))

    def refresh_at_the_end(self) -> None:
        """A variable may have been given a new tensor since the last update."""
        self.tensors, self._frames = self.tensors | self._look_up(), []

    def refresh(self) -> None:
        self._frames = list(user_frames())
        self.tensors = self._look_up()
        self._names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def names_in(self, models: Iterable[nn.Module]) -> set[str]:
        """Of their weights and buffers."""
        tensors = {t for model in models for t in (*model.parameters(), *model.buffers())}
        return set(filter(None, (self.name_of(private.local_part(t)) for t in tensors)))

    def is_lasting(self, name: str) -> bool:
        """Whether it is part of a model or an average, and no temporary or optimizer's state."""
        variable = self.variables[name]
        return variable.is_registered or (bool(variable.path) and name in self.near)
