"""Calling a factory, and refusing what it should not have returned."""

import inspect
import json
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.errors import BadInput
from gradclock.methods.workload import Workload, call_model
from gradclock.runner.cases import Target
from gradclock.runner.factories.importing import find_factory, forget_user_modules
from gradclock.torch_ext import batch
from gradclock.torch_ext.frames import defined_at, located
from gradclock.torch_ext.randomness import seed_all

_SHAPE = "Return (model, inputs, targets, loss_fn) or a gradclock.Workload."
_handed_out: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def default_batch_size(factory: Callable[..., Any]) -> int | None:
    parameter = inspect.signature(factory).parameters.get("batch_size")
    return parameter.default if parameter and isinstance(parameter.default, int) else None


def takes_batch_size(factory: Callable[..., Any]) -> bool:
    parameters = inspect.signature(factory).parameters
    return "batch_size" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _call(target: Target, batch_size: int | None, args: str, seed: int) -> Workload:
    factory = find_factory(target)
    where = defined_at(factory) or target.label
    arguments = json.loads(args or "{}")
    if batch_size is not None and takes_batch_size(factory):
        arguments["batch_size"] = batch_size
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        names = ", ".join(inspect.signature(factory).parameters) or "no arguments"
        raise BadInput(
            f"{where}: cannot call {target.label}: {error}. It takes: {names}. "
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
        raise BadInput(f"{where}: {target.label} returned {fault}. {_SHAPE}")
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
        value = vars(made)[name]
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


def build(target: Target, batch_size: int | None, args: str = "", seed: int = 0) -> Workload:
    """A workload whose model and batch no earlier call has returned."""
    work = _call(target, batch_size, args, seed)
    if _is_shared(_kept(work)):  # the model is a global: import the user's code afresh
        forget_user_modules()
        work = _call(target, batch_size, args, seed)
    if _is_shared(work.model.parameters()):
        raise BadInput(f"{target.label} returns the same model each time. Make it build a new one.")
    work.inputs, work.targets = batch.map_tensors(_own, (work.inputs, work.targets))
    _handed_out.update((id(tensor), tensor) for tensor in _kept(work))
    if any(nn.parameter.is_lazy(t) for t in (*work.model.parameters(), *work.model.buffers())):
        try:
            with torch.no_grad():
                call_model(work.model, work.inputs)
        except Exception as error:
            raise BadInput(f"The model failed on its batch. {located(error)}") from None
    return work


def take_back() -> None:
    """What was built and never used may be handed out again."""
    _handed_out.clear()


def move(work: Workload, device: torch.device, float64: bool = False) -> tuple[Any, Any]:
    """Move the model and a loss module, and return the batch there."""
    for module in (work.model, work.loss_fn):
        if isinstance(module, nn.Module):
            module.to(device)
            if float64:
                module.double()
    return batch.map_tensors(lambda t: batch.moved(t, device), (work.inputs, work.targets))
