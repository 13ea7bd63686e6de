"""Where to intercept a script's backward passes, loaders and kernels."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradclock.torch_ext.private.versions import serves


@serves("Following a script")
def backward_engine() -> tuple[Any, str]:
    """The holder and name of the function that both `backward` and `autograd.grad` call."""
    return torch.autograd, torch.autograd._engine_run_backward.__name__


def backward_options(more: tuple, named: dict[str, Any]) -> tuple[bool, tuple[Any, ...]]:
    """From that function's later arguments: whether it is in a forward pass, and its inputs."""
    _, creates_graph, inputs = more[:3]
    return creates_graph and not named.get("accumulate_grad"), tuple(inputs)


@serves("Following a script")
def loader_iterator() -> type:
    """The class whose `__next__` gives every `DataLoader`'s batches."""
    return torch.utils.data.dataloader._BaseDataLoaderIter


@serves("Checking a script")
def loader_indices() -> tuple[type, str]:
    """The class and name of the method that gives the indices of a loader's next batch."""
    kind: Any = loader_iterator()
    inspect.getattr_static(kind, name := "_next_index")  # raises if it has moved
    return kind, name


class LoaderProgress(NamedTuple):
    left: int | None  # batches, unless the loader is a stream or has no length
    order: Any  # an object that is new in each pass
    has_workers: bool


@serves("Checking a script")
def loader_progress(batches: Any) -> LoaderProgress:
    left = None
    if not isinstance(batches._dataset, torch.utils.data.IterableDataset):
        with suppress(TypeError):
            left = len(batches) - batches._num_yielded
    return LoaderProgress(left, batches._sampler_iter, batches._num_workers > 0)


@serves("Checking a script")
def skip_batches(batches: Any, count: int) -> None:
    """Leave out a loader's next batches. Only those that its workers have begun are loaded."""
    begun = min(count, batches._send_idx - batches._rcvd_idx) if batches._num_workers else 0
    for _ in range(count - begun):
        next(batches._sampler_iter, None)
    for _ in range(begun):
        batches._next_data()
    batches._num_yielded += count


@serves("Checking a script")
def autocast_switch(context: torch.autocast, enabled: bool | None) -> bool:
    """Whether it was enabled. Unless `enabled` is None, it is that from now on."""
    before = context._enabled
    context._enabled = before if enabled is None else enabled
    return before


@serves("Checking a script")
def replace_composite(name: str, kernel: Callable[..., Tensor]) -> Any:
    """Replace an operator made of others, for the compiler too, while the result is held."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "CompositeImplicitAutograd")
    operator = getattr(torch.ops.aten, name).default
    operator.py_kernels.update(dict.fromkeys(operator.py_kernels, kernel))
    operator._dispatch_cache.clear()
    return library


@serves("Checking a script")
def wrap_kernel(name: str, wrapper: Callable[..., Any]) -> Any:
    """While the result is held, `wrapper` gets the operator's kernel, and then its arguments."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        return wrapper(partial(operator.redispatch, below), *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


@serves("Differentiating a recurrent layer in eval mode")
def recurrent_kernels() -> list[tuple[Any, str]]:
    """The holder and name of each function that runs an `nn.LSTM`, `nn.GRU` or `nn.RNN`."""
    return [(torch._VF, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
