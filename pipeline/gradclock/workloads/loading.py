"""Calling a factory, and refusing what it should not have returned."""

import inspect
import json
import random
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradclock.errors import BadInput
from gradclock.specs import Source
from gradclock.workloads import batch
from gradclock.workloads.contract import Workload, call_model, loss_of
from gradclock.workloads.fixes import FIXES
from gradclock.workloads.frames import defined_at, located
from gradclock.workloads.importing import find_factory, forget_user_modules

_SHAPE = "Return (model, inputs, targets, loss_fn) or a gradclock.Workload."
_handed_out: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def default_batch_size(factory: Callable[..., Any]) -> int | None:
    parameter = inspect.signature(factory).parameters.get("batch_size")
    return parameter.default if parameter and isinstance(parameter.default, int) else None


def takes_batch_size(factory: Callable[..., Any]) -> bool:
    parameters = inspect.signature(factory).parameters
    return "batch_size" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _call(source: Source, batch_size: int | None, args: str, seed: int) -> Workload:
    factory = find_factory(source)
    where = defined_at(factory) or source.label
    arguments = json.loads(args or "{}")
    if batch_size is not None and takes_batch_size(factory):
        arguments["batch_size"] = batch_size
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        names = ", ".join(inspect.signature(factory).parameters) or "no arguments"
        raise BadInput(
            f"{where}: cannot call {source.label}: {error}. It takes: {names}. "
            "Set them with batch_size= and +args.NAME=."
        ) from None
    seed_all(seed)
    try:
        made = factory(**arguments)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"The factory failed. {located(error, where)}") from None
    if isinstance(made, tuple | list) and len(made) == 4:
        made = Workload(*made)
    if fault := _fault(made):
        raise BadInput(f"{where}: {source.label} returned {fault}. {_SHAPE}")
    return replace(made)


def _fault(made: Any) -> str:
    if not isinstance(made, Workload):
        count = f" of {len(made)} items" if isinstance(made, tuple | list) else ""
        return "None" if made is None else f"a {type(made).__name__}{count}"
    if not isinstance(made.model, nn.Module):
        return f"a {type(made.model).__name__} as its model, not a torch.nn.Module"
    if not batch.tensors(made.inputs):
        return f"inputs (a {type(made.inputs).__name__}) that hold no tensor"
    if not isinstance(made.methods, Mapping):
        return "methods that are not a dict from name to function"
    for name in ("loss_fn", "optimizer", "loader"):
        value = getattr(made, name)
        if value is not None and not callable(value):
            return f"a {type(value).__name__} as its {name}, not a function"
    for name, method in made.methods.items():
        if not callable(method):
            return f"a {type(method).__name__} as its method {name!r}, not a function"
    return ""


def _is_shared(tensors: Iterable[Tensor]) -> bool:
    return any(id(tensor) in _handed_out for tensor in tensors)


def _kept(work: Workload) -> list[Tensor]:
    """The tensors that are used as the factory made them. The rest of the batch is copied."""
    data = batch.tensors((work.inputs, work.targets))
    return [*work.model.parameters(), *filter(batch.is_asked_for, data)]


def _own(tensor: Tensor) -> Tensor:
    fresh = batch.is_asked_for(tensor) and not _is_shared([tensor])
    return tensor if fresh else batch.copy_strided(tensor)


def build(source: Source, batch_size: int | None, args: str = "", seed: int = 0) -> Workload:
    """A workload whose model and batch no earlier call has returned."""
    if source.fix == ("flush_denormals",):
        FIXES["flush_denormals"]()
    work = _call(source, batch_size, args, seed)
    if _is_shared(_kept(work)):  # the model is a global: import the user's code afresh
        forget_user_modules()
        work = _call(source, batch_size, args, seed)
    if _is_shared(work.model.parameters()):
        raise BadInput(f"{source.label} returns the same model each time. Make it build a new one.")
    work.inputs, work.targets = batch.map_tensors(_own, (work.inputs, work.targets))
    _handed_out.update((id(tensor), tensor) for tensor in _kept(work))
    if any(nn.parameter.is_lazy(t) for t in (*work.model.parameters(), *work.model.buffers())):
        try:
            with torch.no_grad():
                call_model(work.model, work.inputs)
        except Exception as error:
            raise BadInput(f"The model failed on its batch. {located(error)}") from None
    if source.fix:
        FIXES[source.fix[0]](work, *source.fix[1:])
    return work


def validate(work: Workload, quantity: str, where: str) -> None:
    """Refuse a workload on which plain autograd gives no usable gradient."""
    leaves = batch.tensors(work.inputs)
    if quantity == "input_gradient":
        wanted = [leaves[i].requires_grad_() for i in batch.differentiable(work.inputs)]
        what, remedy = "a floating-point input", "Use quantity=gradient, or pass real-valued inputs"
    else:
        wanted = [parameter for parameter in work.model.parameters() if parameter.requires_grad]
        what, remedy = "a trainable parameter", "Unfreeze one, or use quantity=input_gradient"
    if not wanted:
        raise BadInput(f"{where}: quantity={quantity} needs {what}, and there is none. {remedy}.")
    for tensor in wanted:
        tensor.grad = None
    try:
        loss = loss_of(call_model(work.model, work.inputs), work.targets, work.loss_fn)
        if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
            loss.backward()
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
    gradients = [tensor.grad for tensor in wanted if tensor.grad is not None]
    if not gradients:
        raise BadInput(
            f"{where}: the loss is not connected to {what}. "
            "Look for detach(), no_grad(), item() or argmax() on the way to it."
        )
    if not all(g.to_dense().isfinite().all() for g in gradients):
        raise BadInput(
            f"{where}: the gradient is not finite. torch.autograd.detect_anomaly() shows where."
        )
