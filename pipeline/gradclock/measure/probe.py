"""Trying a factory once, in a worker, before anything is timed."""

import sys
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from gradclock.measure.code import digests, with_imports
from gradclock.measure.devices import Switches
from gradclock.results.records import TRAINING
from gradclock.specs import Probe, Source
from gradclock.workloads import batch, loading
from gradclock.workloads.contract import Workload, call_model
from gradclock.workloads.frames import USER, defined_at, rank
from gradclock.workloads.importing import find_factory, user_modules


def _loss_line(work: Workload) -> str:
    stars = (
        "*" if isinstance(work.inputs, tuple) else "**" if isinstance(work.inputs, Mapping) else ""
    )
    output = f"model({stars}inputs)"
    if work.loss_fn is not None:
        return f"loss_fn({output}, targets)"
    result = call_model(work.model, work.inputs)
    return output + (
        ".loss" if hasattr(result, "loss") else '["loss"]' * isinstance(result, Mapping)
    )


def _item_names(work: Workload, size: int) -> str:
    item: object = None, None
    with suppress(Exception):  # the cases that use the loader report its failure
        item = next(iter(work.loader(size))) if work.loader else item
    if not isinstance(item, tuple | list):
        return "inputs"
    has_targets = work.targets is not None or item[-1] is None
    spread = isinstance(work.inputs, tuple) and isinstance(item[0], torch.Tensor)
    return f"{'*' * spread}inputs,{' targets' * has_targets}"


def _code(factory: Callable[..., object], before: Container[str]) -> dict[str, str]:
    """The factory's own package counts as the user's even when it is installed."""
    package = (getattr(factory, "__module__", "") or "").split(".")[0]
    files = [file for name, file in user_modules(package).items() if name not in before]
    folders = [Path(folder) for folder in sys.path if rank(folder) == USER]
    return digests(with_imports(files, folders))


def probe(
    source: Source, batch_size: int | None, args: str, quantity: str, device: str, seed: int
) -> Probe:
    before = set(sys.modules)
    factory = find_factory(source)
    work = loading.build(source, batch_size, args, seed)
    switches = Switches.read().describe()
    for module in (work.model, work.loss_fn):
        if isinstance(module, nn.Module):
            module.to(device)
    data = batch.map_tensors(
        lambda t: batch.moved(t, torch.device(device)), (work.inputs, work.targets)
    )
    work.inputs, work.targets = data
    loading.validate(work, quantity, defined_at(factory) or source.label)
    size = loading.default_batch_size(factory) or batch.batch_size(*data)
    return Probe(
        batch_size=size,
        resizable=loading.takes_batch_size(factory),
        loss=_loss_line(work),
        lone_input=isinstance(work.inputs, torch.Tensor),
        item=_item_names(work, size) if quantity in TRAINING else "",
        own_methods=tuple(work.methods),
        imports=_code(factory, before),
        switches=switches,
    )
