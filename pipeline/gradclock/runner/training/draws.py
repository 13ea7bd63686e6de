"""Random draws that do not depend on a tensor's layout, and a stand-in for dropout."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradclock.runner.training.seeds import Seed, Seeds
from gradclock.torch_ext import private

_KINDS = {
    "dropout": "dropout",
    "feature_dropout": "dropout of whole channels",
    "alpha_dropout": "alpha dropout",
    "feature_alpha_dropout": "alpha dropout of whole channels",
}
_FILLS = "normal_", "exponential_"
_IN_BACKWARD = 0x6AD_C10C  # the generator's seed during a backward pass


@dataclass
class Count:
    calls: int = 0
    elements: int = 0

    def add(self, elements: int) -> None:
        self.calls, self.elements = self.calls + 1, self.elements + elements

    def exceeds(self, other: "Count") -> bool:
        """A right edit may change one of the two, by merging calls or by skipping zeros."""
        return self.calls > other.calls and self.elements > other.elements


@dataclass
class Dropouts:
    """Each kind and rate of dropout between two updates."""

    applied: dict[str, Count]
    differentiated: dict[str, Count]
    uniform: int = 0  # numbers drawn otherwise, as for a mask that is made by hand
    out_of_order: int = 0  # numbers drawn for a tensor whose layout is not the usual one
    by_a_loader: bool = False  # whether one has drawn any in this process, and not in workers
    seed: Seed | None = None  # that torch had been given, when a mask was drawn

    @property
    def elements(self) -> int:
        return sum(count.elements for count in self.applied.values())

    def falls_otherwise(self, other: "Dropouts") -> bool:
        """Whether, outside the check, the same seed would give the two other numbers."""
        return (self.out_of_order, self.by_a_loader) != (other.out_of_order, other.by_a_loader)

    def is_made_otherwise(self, other: "Dropouts") -> bool:
        """Whether one side seems to draw by hand what the other leaves to torch's dropout."""
        return (self.elements - other.elements) * (self.uniform - other.uniform) < 0

    def difference(self, original: "Dropouts") -> str:
        for name in self.applied.keys() | original.differentiated.keys():
            ours, theirs = self.applied.get(name, Count()), original.applied.get(name, Count())
            trained = original.differentiated.get(name, Count())
            is_less = theirs.exceeds(ours) and trained.exceeds(
                self.differentiated.get(name, Count())
            )
            if ours.exceeds(theirs) or is_less:
                return f"it has {self}, where the original has {original}"
        if None not in (self.seed, original.seed) and self.seed != original.seed:
            return f"its dropout draws from the seed {self.seed}, and not {original.seed}"
        return ""

    def __str__(self) -> str:
        counts = [f"{name} ({count.calls}×)" for name, count in sorted(self.applied.items())]
        return " and ".join(counts) or "no dropout"


def _in_logical_order(draw: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return draw(tensor, *args, **kwargs)
    dense = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    return tensor.detach().copy_(draw(dense, *args, **kwargs))


def _bernoulli(_: Any, tensor: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
    """As `rand() < p` would, so that an edit may write either."""
    drawn = torch.rand(tensor.shape, generator=generator, device=tensor.device)
    return tensor.detach().copy_(drawn < p)


class Draws:
    """Replaces torch's kernels, for the rest of this process.

    Dropout's mask becomes a smooth function of each element's value and of the rate. It is then
    the same wherever an element lies and however many there are, and still tells one rate, kind or
    place in the model from another.
    """

    def __init__(self, seeds: Seeds) -> None:
        self.seeds = seeds
        self.count_anew()
        self.libraries = [private.wrap_kernel(name, self._fill) for name in _FILLS]
        self.libraries.append(private.wrap_kernel("uniform_", self._uniform))
        self.libraries.append(private.wrap_kernel("bernoulli_.float", _bernoulli))
        for name in _KINDS:
            for in_place in (False, True):
                kernel = partial(self._dropout, name, in_place)
                self.libraries.append(
                    private.replace_composite(f"{name}_" if in_place else name, kernel)
                )

    def count_anew(self) -> None:
        self.counts = Dropouts(defaultdict(Count), defaultdict(Count))

    def note_loader_draw(self) -> None:
        self.counts.by_a_loader = True

    def _note_the_layout(self, tensor: Tensor) -> None:
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            self.counts.out_of_order += tensor.numel()

    def _fill(self, draw: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._note_the_layout(tensor)
        return _in_logical_order(draw, tensor, *args, **kwargs)

    def _uniform(self, draw: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.counts.uniform += tensor.numel()
        return self._fill(draw, tensor, *args, **kwargs)

    def _dropout(self, kind: str, in_place: bool, input: Tensor, p: float, train: bool) -> Tensor:
        if not (train and p):
            return input
        phase = 1 + list(_KINDS).index(kind)
        if torch.initial_seed() == _IN_BACKWARD:  # a checkpoint that would not repeat its mask
            phase += 2
        wave = torch.sin(3 * torch.asinh(4 * input.detach()) + phase)
        result = input.mul_(1 + p / 2 * wave) if in_place else input * (1 + p / 2 * wave)
        if type(result) is Tensor:  # and no compiler's stand-in
            name, size = f"{_KINDS[kind]} at rate {p:.4g}", input.numel()
            if "feature" not in kind:  # or it draws for whole channels
                self._note_the_layout(input)
            if private.running_node() is None:
                self.counts.applied[name].add(size)
                self.counts.seed = self.seeds.of_cuda() if input.is_cuda else self.seeds.of_torch()
            if result.requires_grad:
                result.register_hook(lambda _: self.counts.differentiated[name].add(size))
        return result


@contextmanager
def in_backward() -> Iterator[None]:
    """Mark torch's random state, so that dropout can tell if a checkpoint has not restored it."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(_IN_BACKWARD)
    try:
        yield
    finally:
        torch.set_rng_state(state)
