"""Making a DataLoader's random numbers depend on its samples, and not on who fetches them."""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from gradclock.runner.training import repeats
from gradclock.runner.training.messages import Stream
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


def _seed_a_worker(seeds: _BatchSeeds, start: repeats.Start, indices: Any) -> Any:
    repeats.before_seeding(start)
    _seed(seeds)
    repeats.after_seeding()
    return indices


def _mixed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


class _Seeding:
    """Sent to a worker in place of a batch's indices, it seeds that worker as it is unpickled.

    So it works however the worker was started.
    """

    def __init__(self, seeds: _BatchSeeds, start: repeats.Start, indices: Any) -> None:
        self.arguments = seeds, start, indices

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
    before = repeats.states()
    yield
    for generator, state in repeats.states().items():
        if state != before[generator]:
            on_draw(generator)


def seed_by_batch(stack: ExitStack, seeds_set: Seeds, on_draw: Callable[[], None]) -> repeats.Notes:
    """Until `stack` closes. Returns where to read how the script's own draws would repeat.

    The script's own seeds count too, so an edit that sets another still shows.
    `on_draw` is called when a batch has drawn random numbers in this process.
    """
    epochs = WeakKeyDictionary[Any, tuple[Any, int, tuple[Seed | None, ...]]]()
    seedings, starts = WeakKeyDictionary[Any, int](), WeakKeyDictionary[Any, repeats.Start]()
    fetching, updates = ExitStack(), seeds_set.updates  # their count tells one epoch from another
    notes = repeats.Notes(stack)
    first_states = cache(repeats.states)  # Python's and NumPy's generators do not tell their seeds

    def start(plain: Any, batches: Any, loader: DataLoader) -> None:
        """A loader draws a seed for its workers, which is new each time and moves no later draw."""
        generator = loader.generator or torch.default_generator
        seedings[batches] = _mixed(seeds_set.of_torch(), generator.initial_seed())
        state = generator.get_state()
        generator.manual_seed(_mixed(state.numpy().tobytes(), updates()))
        try:
            plain(batches, loader)
        finally:
            generator.set_state(state)

    def seeds_of(batches: Any, indices: Any) -> _BatchSeeds:
        _, first_update, (python, numpy) = epochs[batches]
        listed = indices.tolist() if hasattr(indices, "tolist") else indices
        seed, first = _mixed(seedings.get(batches), first_update, listed), first_states()
        return _BatchSeeds(
            _mixed(seed, first["Python"], python), _mixed(seed, first["NumPy"], numpy), seed
        )

    def note_draw(count: int, generator: str) -> None:
        notes.own.setdefault(generator, Stream(generator, count, first_states()[generator]))
        on_draw()

    def next_indices(plain: Any, batches: Any) -> Any:
        indices, progress = plain(batches), private.loader_progress(batches)
        if progress.left is None:
            return indices
        if batches not in epochs or epochs[batches][0] is not progress.order:
            epochs[batches] = progress.order, updates(), seeds_set.set_in_training()
        seeds = seeds_of(batches, indices)
        began = starts.setdefault(batches, repeats.Start(notes.file, progress.left, updates()))
        if progress.has_workers:
            return _Seeding(seeds, began, indices)
        fetching.enter_context(_keeping_random_state())
        _seed(seeds)
        fetching.enter_context(_telling_of_draws(partial(note_draw, began.batches)))
        return indices

    def fetch(plain: Any, batches: Any) -> Any:
        with fetching:
            return plain(batches)

    iterator = private.loader_iterator()
    stack.enter_context(around(*private.loader_indices(), next_indices))
    stack.enter_context(around(iterator, "__next__", fetch))
    stack.enter_context(around(iterator, "__init__", start))
    stack.enter_context(around(RandomSampler, "__iter__", _shuffle))
    return notes
