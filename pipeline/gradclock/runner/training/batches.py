"""Making a DataLoader's random numbers depend on its samples, and not on who fetches them."""

import random
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from gradclock.runner.training import repeats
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


def _seeding_of(loader: DataLoader, seed: Seed) -> int:
    """What the script has done to seed a loader's draws, whether or not it has workers."""
    code = getattr(loader.worker_init_fn, "__code__", None)
    numbers = code and [each for each in code.co_consts if isinstance(each, int)]
    own_seed = loader.generator and loader.generator.initial_seed()
    return _mixed(seed, own_seed, code and (code.co_code, code.co_names, numbers))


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
def _telling_of_draws(on_draw: Callable[[], None]) -> Iterator[None]:
    before = repeats.states()
    yield
    if repeats.states() != before:
        on_draw()


def seed_by_batch(stack: ExitStack, seeds_set: Seeds, on_draw: Callable[[], None]) -> Path:
    """Until `stack` closes.

    The script's own seeds count too, so an edit that gives all ranks one seed still shows.
    `on_draw` is called when a batch has drawn random numbers in this process. Returns the file
    in which workers note how their own draws would repeat.
    """
    epochs, seedings = WeakKeyDictionary[Any, tuple[Any, int]](), WeakKeyDictionary[Any, int]()
    updates = seeds_set.updates  # their count tells one epoch from another
    fetching, starts = ExitStack(), WeakKeyDictionary[Any, repeats.Start]()
    notes = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)  # noqa: SIM115

    @cache
    def first_states() -> tuple[int, int]:
        """Python's and NumPy's generators do not tell their seeds."""
        key = np.random.get_state(legacy=False)["state"]["key"]
        return _mixed(random.getstate()[1]), _mixed(key.tobytes())

    def start(plain: Any, batches: Any, loader: DataLoader) -> None:
        """A loader draws a seed for its workers. That must not move the draws that follow,
        and must still be new in each epoch.
        """
        seedings[batches] = _seeding_of(loader, seeds_set.current())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_mixed(repeats.states()["torch"], updates()))
            plain(batches, loader)

    def next_indices(plain: Any, batches: Any) -> Any:
        indices, progress = plain(batches), private.loader_progress(batches)
        if progress.left is None:
            return indices
        if batches not in epochs or epochs[batches][0] is not progress.order:
            epochs[batches] = progress.order, updates()
        listed = indices.tolist() if hasattr(indices, "tolist") else indices
        seed = _mixed(seedings.get(batches), epochs[batches][1], listed)
        seeds = _BatchSeeds(_mixed(seed, first_states()[0]), _mixed(seed, first_states()[1]), seed)
        if progress.has_workers:
            began = starts.setdefault(batches, repeats.Start(notes, progress.left, updates()))
            return _Seeding(seeds, began, indices)
        fetching.enter_context(_keeping_random_state())
        _seed(seeds)
        fetching.enter_context(_telling_of_draws(on_draw))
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
