"""Fixes that change how a `DataLoader` fetches its batches."""

import ast
import linecache
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from gradclock import host
from gradclock.profiler.fixes.base import LEAST_SHARE, Fix, Observed, place
from gradclock.profiler.parts import bytes_of
from gradclock.torch_ext import batch

_MOST_WORKERS = 4
_TRIED_ITEMS = 16
_PRELOAD_S, _PRELOAD_BYTES = 1.0, 1e9
_BATCHING = "batch_size", "drop_last", "sampler", "batch_sampler"  # a new loader has others


def _length(loader: DataLoader) -> int:
    """Its dataset's, or -1 for a stream."""
    return len(loader.dataset) if isinstance(loader.dataset, Sized) else -1


def _are_equal(first: Any, second: Any) -> bool:
    ours, theirs = batch.tensors(first), batch.tensors(second)
    return len(ours) == len(theirs) > 0 and all(map(torch.equal, ours, theirs))


def _slow_loader(seen: Observed) -> Any:
    """The loop's own `DataLoader`, if it is worth a change."""
    loader = seen.observer.loader
    is_slow = seen.evidence.loader and seen.share("data") >= LEAST_SHARE
    return loader if is_slow and isinstance(loader, DataLoader) else None


def _plain_dataset(seen: Observed) -> tuple[Any, list[int]]:
    """Its dataset and a few indices, if it stacks items as usual and we may fetch some."""
    loader = _slow_loader(seen)
    if loader is None or not seen.observer.is_disposable:
        return None, []
    if loader.batch_sampler is None or loader.collate_fn is not default_collate:
        return None, []
    return loader.dataset, list(range(min(_TRIED_ITEMS, _length(loader))))


def _stacked(data: Any, indices: Any) -> Any:
    return default_collate([data[index] for index in indices])


def _takes_a_list(data: Any, indices: list[int]) -> bool:
    with suppress(Exception):  # few datasets do
        return _are_equal(data[indices], _stacked(data, indices))
    return False


def _if_the_items_change(seen: Observed) -> str:
    doubt = seen.later.may_change(_slow_loader(seen).dataset) if seen.later else ""
    return doubt and f"the dataset's items never change, and {doubt}"


def _if_its_batching_is_read(seen: Observed) -> str:
    doubt = seen.later.may_read(_BATCHING, of=seen.observer.loader) if seen.later else ""
    return doubt and f"nothing reads the loader's batch_size or samplers, and {doubt}"


def _is_under_main_guard(file: str, line: int) -> bool:
    return any(
        isinstance(part, ast.If)
        and "__name__" in ast.unparse(part.test)
        and part.lineno <= line <= (part.end_lineno or 0)
        for part in ast.parse("".join(linecache.getlines(file))).body
    )


def _can_start_workers(seen: Observed, loader: DataLoader) -> bool:
    """A worker that is no fork imports the script again, which must not start its training."""
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    outermost = seen.later.lines[-1:] if seen.later else []
    return method == "fork" or all(_is_under_main_guard(*line) for line in outermost)


class _ByBatch(Dataset):
    def __init__(self, fetch: Callable[[list[int]], Any]) -> None:
        self.fetch = fetch

    def __getitem__(self, indices: list[int]) -> Any:
        return self.fetch(indices)


def _by_batch(loader: DataLoader, fetch: Callable[[list[int]], Any]) -> DataLoader:
    order = loader.batch_sampler
    return DataLoader(_ByBatch(fetch), None, sampler=order, generator=loader.generator)


@dataclass(kw_only=True)
class LoaderFix(Fix):
    """A fix that puts another loader in the place of one, which it knows by its `length`."""

    length: int
    by_gradient: bool = False
    rivals = "loader"

    @classmethod
    def of(cls, seen: Observed, code: str, **more: Any) -> Fix:
        """In `code`, `{0}` is the loader's variable."""
        loader, variable = _slow_loader(seen), seen.observer.loader_name or "YOUR_LOADER"
        more = {"where": seen.after(loader), "clue": seen.clue("loader")} | more
        return cls(code=code.format(variable), length=_length(loader), **more)

    def changed(self, loader: DataLoader) -> DataLoader:
        raise NotImplementedError

    def at_start(self) -> None:
        plain, changed = DataLoader.__iter__, dict[DataLoader, DataLoader]()

        def iterate(given: DataLoader) -> Any:
            if given not in changed:
                changed[given] = self.changed(given) if _length(given) == self.length else given
            return plain(changed[given])

        DataLoader.__iter__ = iterate  # type: ignore[method-assign]


class WholeBatches(LoaderFix):
    """Index the dataset with all of a batch's indices at once."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if _takes_a_list(*_plain_dataset(seen)):
            yield cls.of(
                seen,
                "{0} = DataLoader({0}.dataset, batch_size=None, sampler={0}.batch_sampler)",
                name="whole_batches",
                advice="Index the dataset with a whole batch: DataLoader(dataset, batch_size=None, "
                "sampler=BatchSampler(sampler, batch_size, drop_last)).",
                condition=_if_its_batching_is_read(seen),
            )

    def changed(self, loader: DataLoader) -> DataLoader:
        return _by_batch(loader, loader.dataset.__getitem__)


class Preloaded(LoaderFix):
    """Fetch every item once, and keep them stacked."""

    @staticmethod
    def _fits(data: Any, indices: list[int]) -> bool:
        """Whether that is quick and small enough, and an item is the same each time."""
        with suppress(Exception):  # it may take no indices
            start, items = time.perf_counter(), _stacked(data, indices)
            seconds, parts = time.perf_counter() - start, len(data) / len(indices)
            is_small = seconds * parts < _PRELOAD_S and bytes_of(items) * parts < _PRELOAD_BYTES
            return is_small and _are_equal(_stacked(data, indices), items)
        return False

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        data, indices = _plain_dataset(seen)
        if _takes_a_list(data, indices) or not cls._fits(data, indices):
            return
        advice = (
            "Fetch every item once before training, stack the items into tensors, and take each "
            "batch from those with one indexing operation."
        )
        code = (
            "items = default_collate([{0}.dataset[i] for i in range(len({0}.dataset))])\n"
            "{0} = DataLoader(TensorDataset(*items), batch_size=None, sampler={0}.batch_sampler)"
        )
        yield cls.of(
            seen,
            code if isinstance(data[0], tuple | list) else f"# {advice}",
            name="preloaded",
            advice=advice,
            condition=_if_the_items_change(seen) or _if_its_batching_is_read(seen),
        )

    def changed(self, loader: DataLoader) -> DataLoader:
        stacked = _stacked(loader.dataset, range(self.length))

        def fetch(indices: list[int]) -> Any:
            rows = torch.as_tensor(indices)
            return batch.map_tensors(lambda tensor: tensor.index_select(0, rows), stacked)

        return _by_batch(loader, fetch)


@dataclass(kw_only=True)
class Workers(LoaderFix):
    """Fetch in other processes, which stay from one epoch to the next."""

    count: int

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        loader, count = _slow_loader(seen), min(_MOST_WORKERS, max(2, host.usable_cores() // 2))
        if loader is not None and count > loader.num_workers and _can_start_workers(seen, loader):
            yield cls.of(
                seen,
                f"num_workers={count}, persistent_workers=True",
                name="workers",
                where=place("among the DataLoader's arguments at", seen.maker(loader)),
                advice=f"Give the DataLoader num_workers={count} and persistent_workers=True.",
                condition=_if_the_items_change(seen),
                count=count,
            )

    def changed(self, loader: DataLoader) -> DataLoader:
        vars(loader).update(num_workers=self.count, prefetch_factor=2, persistent_workers=True)
        return loader
