"""Batches: tensors nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor


def _map_each(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [_map_each(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, item in tree.items():
            mapping[key] = _map_each(function, item)
        return mapping
    if parts := _fields(tree):
        tree = copy.copy(tree)
        for name, item in parts.items():
            object.__setattr__(tree, name, _map_each(function, item))
    return tree


def _fields(tree: Any) -> dict[str, object]:
    is_record = dataclasses.is_dataclass(tree) and not isinstance(tree, type)
    return {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree)} if is_record else {}


def children(tree: Any) -> Sequence[Any] | None:
    """What a container holds, or None for anything else."""
    if isinstance(tree, tuple | list):
        return tree
    if isinstance(tree, Mapping):
        return list(tree.values())
    return list(_fields(tree).values()) or None


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each tensor. One that is there twice stays one."""
    if isinstance(tree, Tensor):
        return function(tree)
    done: dict[int, Any] = {}

    def once(tensor: Tensor) -> Any:
        if id(tensor) not in done:
            done[id(tensor)] = function(tensor)
        return done[id(tensor)]

    return _map_each(once, tree)


def replaced(tree: Any, old: Iterable[Tensor], new: Iterable[Any]) -> Any:
    """`tree` with each tensor of `old`, wherever it occurs, replaced by its partner in `new`."""
    partners = dict(zip(map(id, old), new, strict=True))
    return _map_each(lambda tensor: partners.get(id(tensor), tensor), tree)


def distinct(tree: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors(tree)}.values())


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    items = tree if type(tree) is tuple else children(tree) or ()
    return [t for item in items for t in ([item] if isinstance(item, Tensor) else tensors(item))]


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """`tree` with its tensors replaced by `values`, in the order of `tensors(tree)`."""
    return replaced(tree, tensors(tree), values)


def is_batched(tensor: Tensor, size: int) -> bool:
    return tensor.shape[:1] == (size,)


def batch_size(inputs: Any, targets: Any) -> int:
    """The commonest first dimension, a tie going to the targets' and then to the first input's."""
    if isinstance(inputs, Tensor) and inputs.dim():
        return inputs.shape[0]
    sizes = [t.shape[0] for t in tensors((targets, inputs)) if t.dim()]
    if not sizes:
        return 1
    several = [size for size in sizes if size != 1]
    leading = [t.shape[:1] for t in (*tensors(targets), *tensors(inputs)[:1]) if t.dim()]
    if len(leading) > 1 and set(leading) == {(1,)}:  # one sample, beside tensors that all share
        return 1
    shared_only = sizes[0] == 1 and len(several) < len(sizes) / 2
    return Counter(sizes if shared_only or not several else several).most_common(1)[0][0]


def take(tree: Any, index: Any, size: int) -> Any:
    """Index every tensor whose first dimension is the batch size."""
    return map_tensors(lambda t: t[index] if is_batched(t, size) else t, tree)


def cut_out(tree: Any, index: Any, size: int) -> Any:
    """Like `take`, but backward stops at the samples, and so can be repeated."""
    return map_tensors(lambda t: as_leaf(t, t) if t.grad_fn else t, take(tree, index, size))


def sample_of(tree: Any, rows: Iterable[Tensor], size: int) -> Any:
    """A batch of one: `rows` stand in for the batched tensors of `tree`, in order."""
    remaining = iter(rows)
    return map_tensors(lambda t: next(remaining).unsqueeze(0) if is_batched(t, size) else t, tree)


def batched(tree: Any, size: int) -> list[Tensor]:
    return [t for t in distinct(tree) if is_batched(t, size)]


def differentiable(inputs: Any) -> list[int]:
    """Which of the inputs `input_gradient` is for: those that require grad, else all real ones."""
    found = tensors(inputs)
    asked = [i for i, t in enumerate(found) if t.requires_grad]
    return asked or [i for i, t in enumerate(found) if t.is_floating_point()]


def as_leaf(new: Tensor, old: Tensor) -> Tensor:
    """`new`, cut from its history, requiring grad if `old` did."""
    return new.detach().requires_grad_(old.requires_grad)


def cloned(tree: Any) -> Any:
    """For a trial call, as a model may change its input in place."""
    return map_tensors(lambda t: t if is_asked_for(t) else as_leaf(t.clone(), t), tree)


def is_asked_for(tensor: Tensor) -> bool:
    """Such a leaf is never copied without need: a loss may hold it, to differentiate by it."""
    return tensor.requires_grad and tensor.is_leaf


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else copy_strided(tensor, device)


def widen(tensor: Tensor) -> Tensor:
    return as_leaf(tensor.double(), tensor) if tensor.is_floating_point() else tensor


def copy_strided(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A copy that keeps gaps and overlaps, which `clone` and `to` would close up."""
    if tensor.layout != torch.strided or not tensor.numel():
        return as_leaf(tensor.to(device or tensor.device, copy=True), tensor)
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span,), (1,)).to(device or tensor.device, copy=True)
    return as_leaf(flat.as_strided(tensor.shape, tensor.stride()), tensor)


def others(tree: Any) -> list[Any]:
    """What a batch holds beside tensors. A list of numbers counts as one thing."""
    items = children(tree)
    if items is None or (isinstance(tree, list) and not tensors(tree)):
        return [tree]
    return [x for item in items if not isinstance(item, Tensor) for x in others(item)]


def is_writable(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return all(step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
