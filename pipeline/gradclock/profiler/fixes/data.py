"""Fixes that change how a `DataLoader` fetches its batches."""

import ast
import multiprocessing
import textwrap
import time
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from gradclock import host
from gradclock.profiler import words
from gradclock.profiler.fixes.base import LEAST_SHARE, Edits, Fix
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.parts import bytes_of
from gradclock.profiler.patches import bindings
from gradclock.profiler.patches.rewrites import IT, Uneditable
from gradclock.profiler.patches.source import keyword
from gradclock.profiler.upcoming import tree
from gradclock.torch_ext import batch

_MOST_WORKERS = 4
_TRIED_ITEMS = 16
_PRELOADED_SHARE = 1 / 16  # of the free memory: several copies run, and stacking needs it twice
_BATCHING = "batch_size", "drop_last", "sampler", "batch_sampler"  # a new loader has others
_DATA = "$torch.utils.data"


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
    if loader is None or not seen.observer.is_disposable or not isinstance(loader.dataset, Sized):
        return None, []
    if loader.batch_sampler is None or loader.collate_fn is not default_collate:
        return None, []
    return loader.dataset, list(range(min(_TRIED_ITEMS, len(loader.dataset))))


def _stacked(data: Any, indices: Any) -> Any:
    return default_collate([data[index] for index in indices])


def _takes_a_list(data: Any, indices: list[int]) -> bool:
    with suppress(Exception):  # few datasets do
        return _are_equal(data[indices], _stacked(data, indices))
    return False


def _if_the_items_change(seen: Observed) -> str:
    doubt = seen.later.may_change(_slow_loader(seen).dataset) if seen.later else ""
    return doubt and f"later code neither changes the dataset nor reads its attributes, and {doubt}"


def _if_its_code_may_change(seen: Observed) -> str:
    """Torch's own datasets of tensors take a list of indices whatever they hold."""
    data = _slow_loader(seen).dataset
    while type(data) is Subset:
        data = data.dataset
    return "" if type(data) in (TensorDataset, Tensor) else _if_the_items_change(seen)


def _if_its_batching_is_read(seen: Observed) -> str:
    doubt = seen.later.may_read(_BATCHING, of=seen.observer.loader) if seen.later else ""
    return doubt and f"nothing reads the loader's batch_size or samplers, and {doubt}"


def _is_under_main_guard(file: str, line: int) -> bool:
    return any(
        isinstance(part, ast.If)
        and "__name__" in ast.unparse(part.test)
        and part.lineno <= line <= (part.end_lineno or 0)
        for part in tree(file).body
    )


def _can_start_workers(seen: Observed, loader: DataLoader) -> bool:
    """A worker that is no fork imports the script again, which must not start its training."""
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    outermost = seen.later.lines[-1:] if seen.later else []
    return method == "fork" or all(_is_under_main_guard(*line) for line in outermost)


def _by_batch(seen: Observed, name: str, purpose: str, dataset: str, first: str = "") -> Edits:
    """Put a loader in its place that indexes `dataset` by whole batches. `{0}` is the old one."""
    loader = _slow_loader(seen)
    seen.constructor(loader)  # a library may read its own loader's settings
    if type(loader) is not DataLoader:
        raise Uneditable(f"its loader is a {type(loader).__name__}, which may do more")
    kept = "".join(
        f", {key}={{0}}.{key}" for key in ("generator", "pin_memory") if vars(loader)[key]
    )
    new = f"{_DATA}.DataLoader({dataset}, batch_size=None, sampler={{0}}.batch_sampler{kept})"
    source, call = made = bindings.expression(seen.observer.makers, loader)
    if not first and (named := bindings.assigned(made)):
        yield from named.then(f"{{0}} = {new}")
        return
    name, body = source.free_name(name), f'"""{purpose}"""\n{first}return {new}'.format("loader")
    helper = f"\n\ndef {name}(loader):\n{textwrap.indent(body, '    ')}"
    yield from source.after(source.last_import, helper) + source.wrap(call, f"{name}({IT})")


class LoaderFix(Fix):
    rivals = "loader"

    @classmethod
    def of(cls, seen: Observed, part: float, **more: Any) -> Fix:
        """It may save that `part` of the loader's time."""
        saves = part * seen.share("data")
        return cls(clue=seen.clue("loader"), saves=saves, by_gradient=False, **more)


class WholeBatches(LoaderFix):
    """Index the dataset with all of a batch's indices at once."""

    phase = "data"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if _takes_a_list(*_plain_dataset(seen)):
            purpose = "Index the dataset once for each batch."
            yield cls.of(
                seen,
                0.9,
                name="whole_batches",
                edits=_by_batch(seen, "in_whole_batches", purpose, "{0}.dataset"),
                advice="Index the dataset with a whole batch: DataLoader(dataset, batch_size=None, "
                "sampler=BatchSampler(sampler, batch_size, drop_last)).",
                condition=_if_its_code_may_change(seen) or _if_its_batching_is_read(seen),
            )


def _preloading(seen: Observed, items: Any, nbytes: float) -> Edits:
    if nbytes > _PRELOADED_SHARE * host.free_memory():
        raise Uneditable(f"its items would take {words.size(nbytes)}, which is too much to try")
    parts = items.values() if isinstance(items, Mapping) else items
    if isinstance(items, Tensor):
        stacked = "items"
    elif type(items) in (list, dict) and all(isinstance(part, Tensor) for part in parts):
        stacked = f"{_DATA}.{'StackDataset(**' if type(items) is dict else 'TensorDataset(*'}items)"
    else:
        raise Uneditable("its items are more than a tuple or a dict of tensors and numbers")
    first = (
        "dataset = {0}.dataset\n"
        f"items = {_DATA}.default_collate([dataset[i] for i in range(len(dataset))])\n"
        f"stacked = {stacked}\n"
    )
    purpose = "Fetch each item once, and index the stacked items once for each batch."
    yield from _by_batch(seen, "preloaded", purpose, "stacked", first)


def _epochs_loading_s(seen: Observed) -> float:
    return seen.share("data") * sum(seen.evidence.wall.values()) * seen.evidence.epoch_steps


class Preloaded(LoaderFix):
    """Fetch every item once, and keep them stacked."""

    phase = "data"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        data, indices = _plain_dataset(seen)
        if not indices or _takes_a_list(data, indices):
            return
        try:
            items, start = _stacked(data, indices), time.perf_counter()
            again, seconds = _stacked(data, indices), time.perf_counter() - start
        except Exception:  # it may take no indices
            return
        if _are_equal(items, again):
            parts = len(data) / len(indices)
            yield cls.of(
                seen,
                0.9,
                name="preloaded",
                edits=_preloading(seen, items, bytes_of(items) * parts),
                advice="Fetch every item once before training, stack the items into tensors, and "
                "take each batch from those with one indexing operation.",
                condition=_if_the_items_change(seen) or _if_its_batching_is_read(seen),
                start_s=max(seconds * parts, _epochs_loading_s(seen)),
            )


def _with_workers(seen: Observed, count: int) -> Edits:
    """They stay from one epoch to the next. Without a `count`, their number stays too."""
    loader = _slow_loader(seen)
    settings = {"num_workers": str(count)} if count else {}
    if not seen.observer.makers.is_direct(loader):
        for name, value in (settings | {"persistent_workers": "True"}).items():
            yield from seen.library_argument("TrainingArguments", f"dataloader_{name}", value)
        return
    source, call = seen.constructor(loader)
    given = keyword(call, "num_workers")
    if not (count or given):
        raise Uneditable(f"{source.place(call)} does not say how many workers there are")
    may_be_none = given and not isinstance(given, ast.Constant)
    settings["persistent_workers"] = (
        f"{source.atom(given)} > 0" if given and may_be_none else "True"
    )
    if count and given and (by_flag := seen.set_default(given, loader.num_workers, str(count))):
        del settings["num_workers"]
        yield from by_flag
    for name, value in settings.items():
        yield from source.set_argument(call, name, value)


class Workers(LoaderFix):
    """Fetch in other processes, which stay from one epoch to the next."""

    has_workers = True

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        loader, count = _slow_loader(seen), min(_MOST_WORKERS, max(2, host.usable_cores() // 2))
        if loader is None:
            return
        if loader.num_workers and not loader.persistent_workers:
            yield cls.of(
                seen,
                0.6,
                name="persistent_workers",
                edits=_with_workers(seen, 0),
                advice="Give the DataLoader persistent_workers=True.",
                condition=_if_the_items_change(seen),
            )
        if count > loader.num_workers and _can_start_workers(seen, loader):
            has_spare_cores = seen.evidence.on_gpu or torch.get_num_threads() < host.usable_cores()
            yield cls.of(
                seen,
                0.6 if has_spare_cores else 0.3,
                name="workers",
                edits=_with_workers(seen, count),
                advice=f"Give the DataLoader num_workers={count} and persistent_workers=True.",
                condition=_if_the_items_change(seen),
            )
