"""What a loop takes from its loaders, and which of that is for validation."""

import sys
from collections import Counter, deque
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.data import DataLoader

from gradclock.torch_ext import private
from gradclock.torch_ext.patching import around

if TYPE_CHECKING:
    from gradclock.runner.loops.steps import Steps


class Feeding:
    """It counts batches and samples into the shape of the step that is running."""

    def __init__(self, steps: "Steps") -> None:
        self.steps = steps
        self.evaluated: nn.Module | None = None  # since the last backward pass
        self._samples_before_validation = 0
        self._sizes = WeakKeyDictionary[Any, deque[int]]()  # of the batches that each has to come
        self._fetched = Counter({0: 0})  # the batches for training, by their size
        # A library may fetch an epoch's first batches before it calls `train()`.
        self._early: dict[int, int] = {}  # their samples, by the id of an unfinished iterator
        self._training_loaders: set[int] = set()

    def watch(self, stack: ExitStack) -> None:
        stack.enter_context(around(private.loader_iterator(), "__next__", self._fetch))
        stack.enter_context(around(*private.loader_indices(), self._draw_indices))
        stack.enter_context(around(DataLoader, "__iter__", self._iterate))
        stack.enter_context(around(nn.Module, "train", self._train))

    @property
    def samples(self) -> int:
        """In the latest step that fetched any from a loader, or 0 if that cannot tell."""
        fed = [step for step in self.steps.history if step.number_of("samples")]
        if not fed:
            return self.steps.shape["samples"]
        has_spare = fed[-1].number_of("batches") > fed[-1].number_of("backward")
        is_for_later_steps = has_spare and len(fed) < len(
            self.steps.history
        )  # as in `list(loader)`
        return 0 if is_for_later_steps else fed[-1].number_of("samples")

    @property
    def batch_size(self) -> int:
        """Of the loader that feeds it, or 0. A step may take several batches."""
        return self.usual_samples()[1] if self.samples else 0

    def usual_samples(self) -> tuple[int, int]:
        """In a step and in one of its batches, most of the time. Zeros if no loader tells."""
        counts = Counter(step.number_of("samples") for step in self.steps.history)
        samples = max(counts, key=lambda count: (counts[count], count), default=0)
        return samples, max(self._fetched, key=self._fetched.__getitem__) if samples else 0

    @property
    def period(self) -> int:
        """The steps in an epoch of the latest loader, or 0 if that is not known."""
        batches = self.steps.history[-1].number_of("batches") if self.steps.history else 0
        loaders = self.steps.iterations.loaders
        with suppress(TypeError):  # a stream may have no length
            return len(loaders[-1]) // batches if batches and loaders else 0
        return 0

    def _iterate(self, plain: Any, loader: DataLoader) -> Any:
        def start() -> Any:
            with _untraced() if loader.num_workers else nullcontext():  # a fork keeps its tracers
                return plain(loader)

        if not self.steps.is_watched():
            return plain(loader)
        self._end_validation()
        batches = self.steps.within("data", loader, start)
        self.steps.iterations.begin(loader, batches, len(self.steps.history), self.steps.backwards)
        self.steps.shape["epochs"] += 1
        return batches

    def _fetch(self, plain: Any, batches: Any) -> Any:
        if not self.steps.is_watched():
            return plain(batches)
        self._end_validation()
        loader, early = self.steps.iterations.loader_of(batches), self._early.pop(id(batches), 0)
        one = self.steps.iterations.of(batches)
        if one and self.steps.iterations.must_end(one, self.steps.backwards):
            if not one.is_epoch:
                self.steps.listener.cut_short(loader, one.batches, one.length or 0)
            raise StopIteration
        item = self.steps.within("data", loader, partial(plain, batches))
        if one:
            one.batches, one.last = one.batches + 1, len(self.steps.history)
        self.steps.shape["batches"] += 1
        sizes = self._sizes.get(batches)
        size = sizes.popleft() if sizes else 0
        if torch.is_grad_enabled():
            self.steps.shape["samples"] += size
            if self.evaluated is None:
                self._training_loaders.add(id(loader))
                self._fetched[size] += 1
            elif id(loader) in self._training_loaders:
                self._early[id(batches)] = early + size
        return item

    def _draw_indices(self, plain: Any, batches: Any) -> Any:
        """Only a batch's indices tell its size: its tensors may be laid out in any way."""
        indices = plain(batches)
        is_batch = isinstance(indices, Sized) and getattr(indices, "ndim", 1) > 0
        self._sizes.setdefault(batches, deque()).append(len(indices) if is_batch else 0)
        return indices

    def _train(self, plain: Any, module: nn.Module, mode: bool = True) -> Any:
        """Validation is what lies between `eval()` and `train()` with no backward pass."""
        if not mode and self.evaluated is None and self.steps.is_watched():
            self.evaluated = module
            self._samples_before_validation, self._early = self.steps.shape["samples"], {}
            self.steps.listener.may_validate()
        result = plain(module, mode)
        if mode and self.evaluated is module and self.steps.is_watched():
            self._end_validation()
        return result

    def _end_validation(self) -> None:
        if self.evaluated is not None and self.evaluated.training:
            self.steps.shape["samples"] = self._samples_before_validation + sum(
                self._early.values()
            )
            self.evaluated = None
            self.steps.listener.validated()


@contextmanager
def _untraced() -> Iterator[None]:
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        with private.without_modes():
            yield
    finally:
        sys.settrace(tracer)
