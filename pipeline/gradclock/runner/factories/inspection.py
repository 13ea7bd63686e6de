"""What a worker finds out before anything is timed: what is here, and what a factory makes."""

import sys
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradclock import devices, host, plugins, quantities
from gradclock.devices import Device
from gradclock.errors import BadInput, Unsupported, summary
from gradclock.methods import items
from gradclock.methods.problem import Problem
from gradclock.methods.workload import Workload, call_model
from gradclock.results.run_record import WorkloadRecord
from gradclock.runner.cases import WorkloadInfo
from gradclock.runner.code import digests, with_imports
from gradclock.runner.factories import loading
from gradclock.runner.factories.built import after_import
from gradclock.runner.factories.importing import find_factory, user_modules
from gradclock.runner.workers.requests import DeviceInfo, InspectWorkload, Inventory, QuantityInfo
from gradclock.torch_ext import batch
from gradclock.torch_ext.frames import USER, defined_at, located, rank, shown
from gradclock.torch_ext.switches import Switches

_BEFORE_ANY = frozenset(sys.modules)  # of the user's code


def _loss_line(work: Workload) -> str:
    stars = (
        "*" if isinstance(work.inputs, tuple) else "**" if isinstance(work.inputs, Mapping) else ""
    )
    output = f"model({stars}inputs)"
    if work.loss_fn is not None:
        return f"loss_fn({output}, targets)"
    result = call_model(work.model, work.inputs)
    return output + (
        ".loss" if hasattr(result, "loss") else ('["loss"]' if isinstance(result, Mapping) else "")
    )


class _Subscript(str):
    def __repr__(self) -> str:
        return f"item[{str(self)}]"


def _unpacking(work: Workload, size: int) -> tuple[str, str]:
    """Python for a loader's item: the names that it unpacks to, and for a dict its parts."""
    item: object = None, None
    with suppress(Exception):  # the cases that use the loader report its failure
        item = next(iter(work.loader(size))) if work.loader else item
        if isinstance(item, Mapping):
            parts = items.picked(items.keys_of(item, work), lambda key: _Subscript(repr(key)))
            return "item", ", ".join(map(repr, parts))
    return _item_names(item, work), ""


def _item_names(item: object, work: Workload) -> str:
    if not isinstance(item, tuple | list):
        return "inputs"
    has_targets = work.targets is not None or item[-1] is None
    spread = isinstance(work.inputs, tuple) and isinstance(item[0], torch.Tensor)
    return ("*inputs," if spread else "inputs,") + (" targets" if has_targets else "")


def _code(factory: Callable[..., object], before: Container[str]) -> dict[str, str]:
    """The factory's own package counts as the user's even when it is installed."""
    package = (getattr(factory, "__module__", "") or "").split(".")[0]
    files = [file for name, file in user_modules(package).items() if name not in before]
    folders = [Path(folder) for folder in sys.path if rank(folder) == USER]
    return digests(with_imports(files, folders))


def _require_a_gradient(problem: Problem, device: Device, where: str) -> list[Any]:
    """Refuse a workload on which plain autograd gives no usable one. Returns the batch it took."""
    work, (what, remedy) = problem.work, quantities.of(problem).needs
    *data, wanted = problem.leaves()(*problem.data)
    if not wanted:
        raise BadInput(
            f"{where}: quantity={problem.quantity} needs {what}, and there is none. {remedy}."
        )
    for tensor in wanted.values():
        tensor.grad = None
    try:
        loss = problem.goal.loss_of(problem, problem.forward(data[0]), data[1])
        if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
            loss.backward()
        device.wait()  # its errors come late
    except Unsupported as error:
        raise BadInput(f"{where}: {error}") from None
    except Exception as error:
        raise BadInput(f"The model failed on its batch. {located(error, where)}") from None
    where = defined_at(work.loss_fn or work.model) or where
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r:.60}"
        raise BadInput(
            f"{where}: the loss {found}, and must be a scalar tensor. Return its mean or sum."
        )
    if not loss.isfinite():
        raise BadInput(f"{where}: the loss is {loss.item()}, not finite. Check the batch and loss.")
    gradients = [tensor.grad for tensor in wanted.values() if tensor.grad is not None]
    if not gradients:
        raise BadInput(
            f"{where}: the loss is not connected to {what}. "
            "Look for detach(), no_grad(), item() or argmax() on the way to it."
        )
    if not all(g.to_dense().isfinite().all() for g in gradients):
        raise BadInput(
            f"{where}: the gradient is not finite. torch.autograd.detect_anomaly() shows where."
        )
    return data


def inspect(request: InspectWorkload) -> WorkloadInfo:
    goals = [quantities.named(name, request.settings) for name in request.quantities]
    before, target, device = _BEFORE_ANY, request.target, devices.named(request.device)
    device.activate()
    replace(after_import(target), threads=host.usable_cores()).apply()
    factory = find_factory(target)
    work = loading.build(target, request.batch_size, request.args, request.seed)
    switches = Switches.read().describe()
    work.inputs, work.targets = loading.move(work, device.place)
    for goal in {goal.needs: goal for goal in goals}.values():
        data = _require_a_gradient(Problem(work, goal), device, defined_at(factory) or target.label)
    work.inputs, work.targets = data
    size = loading.default_batch_size(factory) or batch.batch_size(*data)
    item, parts = _unpacking(work, size) if any(goal.trains for goal in goals) else ("", "")
    record = WorkloadRecord(
        loss=_loss_line(work),
        lone_input=isinstance(work.inputs, torch.Tensor),
        item=item,
        parts=parts,
        switches=switches,
    )
    resizable = loading.takes_batch_size(factory)
    code = _code(factory, before)
    return WorkloadInfo(size, resizable, tuple(work.methods), code, record, bool(work.loader))


def inventory() -> Inventory:
    """A device or a quantity whose file is broken fails only the runs that ask for it."""
    working, faults, gpus, versions = dict[str, DeviceInfo](), {}, [], dict[str, object]()
    for kind, path in sorted(plugins.files("devices").items()):
        try:
            count, before = devices.named(kind).count(), len(working)
        except Exception as error:
            faults[kind] = f"{shown(str(path))} failed ({summary(error, 200)})"
            continue
        for index in range(count):
            device = devices.named(name := f"{kind}:{index}" if index else kind)
            try:
                gpu, lock = device.describe()
            except Exception as error:
                faults[name] = f"torch counts it, but cannot use it ({summary(error, 200)})"
            else:
                working[name] = DeviceInfo(lock, device.captures)
                gpus += [gpu] if gpu else []
        versions |= devices.named(kind).versions(present=len(working) > before)
    known = {}
    for name in plugins.files("quantities"):
        with suppress(BadInput):
            q, settings = quantities.kind(name), quantities.settings_of(name)
            known[name] = QuantityInfo(q.baseline, q.yardstick, q.trains, settings)
    return Inventory(host.describe(gpus, versions), working, faults, known)
