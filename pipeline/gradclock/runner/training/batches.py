"""Making a DataLoader's random numbers depend on its samples, and not on who fetches them."""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from gradclock.runner.training import duplicates
from gradclock.runner.training.messages import RandomStream
from gradclock.runner.training.seeds import Seed, Seeds
from gradclock.torch_ext import private
from gradclock.torch_ext.patching import around


class _BatchSeeds(NamedTuple):
    python: int
    numpy: int
    torch: int


def _seed(seeds: _BatchSeeds) -> None:
    random.seed(seeds.python)
    np.random.seed(seeds.numpy)
    torch.default_generator.manual_seed(seeds.torch)


def _seed_a_worker(seeds: _BatchSeeds, start: duplicates.Start, file: Path, indices: Any) -> Any:
    duplicates.before_seeding(start, file)
    _seed(seeds)
    duplicates.after_seeding()
    return indices


def _mixed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


class _Seeding:
    """Sent to a worker in place of a batch's indices, it seeds that worker as it is unpickled.

    So it works however the worker was started.
    """

    def __init__(
        self, seeds: _BatchSeeds, start: duplicates.Start, file: Path, indices: Any
    ) -> None:
        self.arguments = seeds, start, file, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_a_worker, self.arguments


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _shuffle(plain: Any, sampler: RandomSampler) -> Iterator[int]:
    """Shuffle as `torch.randperm` does, which a loop without a loader would call."""
    size = len(sampler.data_source)
    if sampler.replacement or sampler.generator or sampler.num_samples != size:
        yield from plain(sampler)
    else:
        yield from torch.randperm(size, device="cpu").tolist()


@contextmanager
def _telling_of_draws(on_draw: Callable[[str], None]) -> Iterator[None]:
    before = duplicates.states()
    yield
    for generator, state in duplicates.states().items():
        if state != before[generator]:
            on_draw(generator)


@dataclass
class _Pass:
    """What is known of one of a loader's iterators."""

    seed: int | None = None  # from those of torch and of the loader, as it was made
    start: duplicates.Start | None = None
    order: object = None  # of the samples in its current epoch
    first_update: int = 0  # of that epoch, which tells it from the others
    script_seeds: tuple[Seed | None, ...] = ()  # Python's and NumPy's, at that time


class BatchSeeder:
    """Seeds each batch until `stack` closes. Its `notes` tell what the script's own seeds would do.

    Those count too, so an edit that sets another still shows.
    `on_draw` is called when a batch has drawn random numbers in this process.
    """

    def __init__(self, stack: ExitStack, seeds: Seeds, on_draw: Callable[[], None]) -> None:
        self.seeds, self.on_draw = seeds, on_draw
        self.notes, self.fetching = duplicates.Notes(stack), ExitStack()
        self.passes = WeakKeyDictionary[Any, _Pass]()
        iterator = private.loader_iterator()
        stack.enter_context(around(*private.loader_indices(), self._next_indices))
        stack.enter_context(around(iterator, "__next__", self._fetch))
        stack.enter_context(around(iterator, "__init__", self._start))
        stack.enter_context(around(RandomSampler, "__iter__", _shuffle))

    @cached_property
    def first_states(self) -> duplicates.States:
        """Python's and NumPy's generators do not tell their seeds."""
        return duplicates.states()

    def _start(self, plain: Any, batches: Any, loader: DataLoader) -> None:
        """A loader draws a seed for its workers, which is new each time and moves no later draw."""
        generator = loader.generator or torch.default_generator
        self.passes[batches] = _Pass(_mixed(self.seeds.of_torch(), generator.initial_seed()))
        self.notes.keeps_workers |= loader.persistent_workers
        state = generator.get_state()
        generator.manual_seed(_mixed(state.numpy().tobytes(), self.seeds.updates()))
        try:
            plain(batches, loader)
        finally:
            generator.set_state(state)

    def _seeds_of(self, current: _Pass, indices: Any) -> _BatchSeeds:
        listed = indices.tolist() if hasattr(indices, "tolist") else indices
        seed, first = _mixed(current.seed, current.first_update, listed), self.first_states
        python, numpy = current.script_seeds
        return _BatchSeeds(
            _mixed(seed, first["Python"], python), _mixed(seed, first["NumPy"], numpy), seed
        )

    def _note_draw(self, count: int, generator: str) -> None:
        stream = RandomStream(generator, count, self.first_states[generator])
        self.notes.own.setdefault(generator, stream)
        self.on_draw()

    def _next_indices(self, plain: Any, batches: Any) -> Any:
        indices, progress = plain(batches), private.loader_progress(batches)
        if progress.left is None:
            return indices
        current, updates = self.passes.setdefault(batches, _Pass()), self.seeds.updates()
        if not current.start or current.order is not progress.order:
            current.order, current.first_update = progress.order, updates
            current.script_seeds = self.seeds.set_in_training()
        current.start = current.start or duplicates.Start(progress.left, updates)
        seeds = self._seeds_of(current, indices)
        if progress.has_workers:
            return _Seeding(seeds, current.start, self.notes.file, indices)
        self.fetching.enter_context(_keeping_random_state())
        _seed(seeds)
        note_draw = partial(self._note_draw, current.start.batches)
        self.fetching.enter_context(_telling_of_draws(note_draw))
        return indices

    def _fetch(self, plain: Any, batches: Any) -> Any:
        with self.fetching:
            return plain(batches)
