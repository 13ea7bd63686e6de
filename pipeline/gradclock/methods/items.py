"""A loader's item as (inputs, targets), shaped like the workload's own batch."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.workload import Workload

_TARGETS = {"label", "labels", "target", "targets", "y"}


def _from_sequence(item: Any, work: Workload) -> tuple[Any, Any]:
    *inputs, targets = item
    if work.targets is None and targets is not None:
        inputs, targets = [*inputs, targets], None
    if not isinstance(work.inputs, tuple):
        return inputs[0], targets
    nested = len(inputs) == 1 and isinstance(inputs[0], tuple | list)
    return tuple(inputs[0] if nested else inputs), targets


def _is_like(value: Any, like: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(like, Tensor):
        return value.dim() == like.dim() and value.is_floating_point() == like.is_floating_point()
    return type(value) is type(like)


def _key(free: dict[Any, Any], like: Any, names: set[str], role: str) -> Any:
    """Take the one key that can play this part: by its name, or else by its type and shape."""
    alike = [key for key, value in free.items() if _is_like(value, like)]
    shaped = [k for k in alike if isinstance(like, Tensor) and free[k].shape[1:] == like.shape[1:]]
    for keys in ([key for key in alike if key in names], alike, shaped):
        if len(keys) == 1:
            del free[keys[0]]
            return keys[0]
    raise Unsupported(
        f"The loader yields a dict, and it is not clear which of {', '.join(map(repr, free))} "
        f"holds the {role}. Name the keys after forward's arguments and 'labels'."
    )


def keys_of(item: Mapping[Any, Any], work: Workload) -> tuple[Any, Any]:
    """The workload's batch, with a key of the item in place of each of its parts."""
    free, arguments = dict(item), list(inspect.signature(work.model.forward).parameters)
    inputs: Any = None
    targets: Any = None
    if isinstance(work.inputs, Mapping):
        inputs = {key: key for key in work.inputs if key in item}
        if not inputs:
            raise Unsupported(
                f"The loader's keys, {', '.join(map(repr, item))}, are not those of the factory's "
                f"inputs, {', '.join(map(repr, work.inputs))}. Name them alike."
            )
        free = {key: value for key, value in item.items() if key not in inputs}
    if isinstance(work.targets, Mapping):
        targets = {key: key for key in work.targets if key in item}
    elif work.targets is not None and work.targets is not work.inputs:
        others = {k: v for k, v in (free or item).items() if k in _TARGETS or k not in arguments}
        free.pop(targets := _key(others or dict(item), work.targets, _TARGETS, "targets"), None)
    if inputs is not None:  # columns that the model does not take, such as an index, stay behind
        inputs |= {
            key: key
            for key in free
            if key in arguments and key not in (targets if isinstance(targets, dict) else ())
        }
    else:
        parts = work.inputs if isinstance(work.inputs, tuple) else (work.inputs,)
        found = tuple(
            _key(free, p, set(arguments[i : i + 1]), "inputs") for i, p in enumerate(parts)
        )
        inputs = found if isinstance(work.inputs, tuple) else found[0]
    return inputs, inputs if work.targets is work.inputs else targets


def picked(keys: Any, take: Any) -> Any:
    """`keys`, each replaced by `take(key)`."""
    if isinstance(keys, tuple):
        return tuple(picked(key, take) for key in keys)
    if isinstance(keys, dict):
        return {name: take(key) for name, key in keys.items()}
    return None if keys is None else take(keys)


class Splitter:
    def __init__(self, work: Workload) -> None:
        self.work, self.known = work, dict[tuple[Any, ...], Any]()

    def __call__(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            if (names := tuple(item)) not in self.known:
                self.known[names] = keys_of(item, self.work)
            return picked(self.known[names], item.__getitem__)
        return _from_sequence(item, self.work) if isinstance(item, tuple | list) else (item, None)
