"""Any other module: each sample gets its own view of the parameters, and autograd does the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradclock.errors import Unsupported
from gradclock.methods.problem import substituted
from gradclock.workloads import batch


class Fallback:
    """Runs one module, children included, under `vmap`, or sample by sample where that fails."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module
        self.substitute = substituted(module)
        self.vectorised = True
        # Learnt on the first, checked batch: a later batch size may equal a mask's length.
        self.roles: dict[tuple[int, ...], tuple[list[bool], list[int]]] = {}

    def __call__(self, arguments: Any, rows: dict[str, Tensor], size: int) -> Any:
        given = batch.tensors(arguments)
        key = tuple(t.dim() for t in given)
        split, axes = self.roles.get(key) or ([batch.is_batched(t, size) for t in given], [])
        if any(cut and not batch.is_batched(t, size) for t, cut in zip(given, split, strict=True)):
            raise self._refusal()
        data = [t for t, cut in zip(given, split, strict=True) if cut]
        if not data:
            raise self._refusal()
        template = None

        def one(parameters: dict[str, Tensor], sample: list[Tensor]) -> list[Tensor]:
            nonlocal template
            own = iter(sample)
            values = (next(own)[None] if cut else t for t, cut in zip(given, split, strict=True))
            args, kwargs = batch.refill(arguments, values)
            # Calling the module runs its hooks, and those of weight_norm make its weight.
            template = self.substitute(parameters, lambda: self.module(*args, **kwargs))
            return batch.tensors(template)

        stacked = self._map(one, rows, data)
        if key not in self.roles:
            whole = batch.tensors(self.module(*arguments[0], **arguments[1]))
            axes = [
                self._axis(s.shape[1:], w.shape, size) for s, w in zip(stacked, whole, strict=True)
            ]
            self.roles[key] = split, axes
        joined = (
            s.movedim(0, axis).flatten(axis, axis + 1)
            for s, axis in zip(stacked, axes, strict=True)
        )
        return batch.refill(template, joined)

    def _map(self, one: Callable[..., Any], rows: dict[str, Tensor], data: list[Tensor]) -> Any:
        if self.vectorised:
            try:
                # Under vmap, fused attention takes its inputs for constants, and saves too little.
                with sdpa_kernel(SDPBackend.MATH):
                    return torch.vmap(one, randomness="different")(rows, data)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                self.vectorised = False
        views = zip(*(t.unbind() for t in rows.values()), strict=True)
        samples = zip(*(t.unbind() for t in data), strict=True)
        pairs = zip(views, samples, strict=True)
        outputs = [one(dict(zip(rows, view, strict=True)), list(sample)) for view, sample in pairs]
        return [torch.stack(column) for column in zip(*outputs, strict=True)]

    def _axis(self, alone: torch.Size, together: torch.Size, size: int) -> int:
        """Which dimension of an output holds the samples."""
        for axis in range(len(alone)):
            if (*alone[:axis], alone[axis] * size, *alone[axis + 1 :]) == tuple(together):
                return axis
        raise self._refusal()

    def _refusal(self) -> Unsupported:
        return not_batch_first(self.name, self.module)


def not_batch_first(name: str, module: nn.Module) -> Unsupported:
    return Unsupported(
        f"Layer {name!r} ({type(module).__name__}) works on a tensor whose first dimension is not "
        "the batch. Put the batch first, and expand what the batch shares, such as position ids."
    )
