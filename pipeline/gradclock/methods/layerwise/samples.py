"""What one forward and one backward pass tell of each sample's gradient."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradclock.errors import BadInput, Unsupported
from gradclock.methods.layerwise.shares import Dense, FactoredGradient, summed
from gradclock.methods.watch import has_memory
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import write_count


def require_finite(norms: Tensor, counted: Tensor | None = None) -> None:
    bad = ~norms.isfinite() if counted is None else ~norms.isfinite() & counted
    if rows := bad.nonzero().flatten().tolist():
        named = ", ".join(map(str, rows[:5])) + (" and others" if len(rows) > 5 else "")
        raise Unsupported(
            f"The gradient of sample {named} is not finite, and would spoil the sum. "
            "Mend its data, or leave it out."
        )


class SampleGradients:
    """The gradients of B samples, from one dropout draw. `losses` has shape (B,).

    Names are those of `named_parameters()`. Only `dense` needs B times the weights' memory.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        shares: dict[str, list[FactoredGradient]],
        losses: Tensor,
        squares: list[Tensor],
    ) -> None:
        self.losses = losses.detach()
        self._weights, self._shares = weights, shares
        like = next(iter(weights.values())).real
        self.dtype = like.dtype
        zeros = like.new_zeros(len(losses), dtype=torch.promote_types(like.dtype, torch.float32))
        self._norms = sum((s.to(zeros.device) for s in squares), zeros).clamp(min=0).sqrt()
        self._writes: list[tuple[Tensor, int]] = []

    @classmethod
    def from_dense(
        cls, weights: dict[str, Tensor], rows: Mapping[str, Tensor | None], losses: Tensor
    ) -> "SampleGradients":
        shares = {name: Dense(g) for name, g in rows.items() if g is not None}
        squares = [share.squares() for share in shares.values()]
        return cls(weights, {name: [share] for name, share in shares.items()}, losses, squares)

    def _outlive(self, theirs: list[Tensor]) -> None:
        """Copy what lies in the caller's tensors, which a step or the next batch may overwrite."""
        places = {t.untyped_storage().data_ptr() for t in theirs if has_memory(t)}

        def own(t: Tensor) -> Tensor:
            return (
                t if has_memory(t) and t.untyped_storage().data_ptr() not in places else t.clone()
            )

        self._shares = batch.map_tensors(own, self._shares)
        self._writes = [(t, write_count(t)) for t in batch.tensors(self._shares)]

    def _current(self) -> dict[str, list[FactoredGradient]]:
        if any(write_count(tensor) != count for tensor, count in self._writes):
            raise Unsupported(
                "A tensor of the forward pass was changed in place after these gradients were "
                "taken, and they still need it. Change a copy."
            )
        return self._shares

    def norms(self) -> Tensor:
        """Shape (B,): each gradient's L2 norm over all trainable parameters."""
        return self._norms.clone()

    def weighted_sum(self, weights: Tensor) -> dict[str, Tensor]:
        """`{name: Tensor[*shape]}`: the sum of `weights[i]` times gradient i.

        Raises Unsupported if a gradient is not finite, unless its weight is 0.
        """
        weights = torch.as_tensor(weights, device=self._norms.device).detach()
        if weights.shape != self._norms.shape:
            raise BadInput(
                f"The weights have shape {tuple(weights.shape)}. Pass one for each of the "
                f"{len(self._norms)} samples."
            )
        if (finite := self._norms.isfinite()).all():
            return self._sum(weights)
        require_finite(self._norms, weights != 0)
        return self._sum(weights[finite], finite)

    def _sum(self, factors: Tensor, samples: Any = None) -> dict[str, Tensor]:
        shares, total = self._current() if len(factors) else {}, {}
        with torch.no_grad(), _in_full(self._norms):
            for name, p in self._weights.items():
                uses = [s if samples is None else s.take(samples) for s in shares.get(name, ())]
                own = uses[0].weighted(factors).reshape(p.shape) if uses else torch.zeros_like(p)
                for share in uses[1:]:
                    own = share.weighted_onto(own, factors)
                total[name] = own.to(p)
        return total

    def clipped(self, max_norm: float) -> "Clipped":
        factors = (max_norm / self._norms).clamp(max=1)
        return Clipped(self._sum(factors), self._norms, self.losses)

    def dot(self, vector: Mapping[str, Tensor]) -> Tensor:
        """Shape (B,): each gradient's inner product with `{name: Tensor[*shape]}`.

        A name that is left out, or None, counts as zeros. An unknown name or shape is BadInput.
        """
        shares, total = self._current(), torch.zeros_like(self._norms)
        for name, part in ((name, part) for name, part in vector.items() if part is not None):
            if name not in self._weights or part.shape != self._weights[name].shape:
                raise BadInput(
                    f"The model has no trainable {name!r} of shape {tuple(part.shape)}. Use the "
                    "names and shapes of named_parameters()."
                )
            with torch.no_grad(), _in_full(total):
                total = sum(
                    (s.dot(part.to_dense()).to(total.device) for s in shares.get(name, ())), total
                )
        return total

    def dense(self) -> dict[str, Tensor]:
        """`{name: Tensor[B, *shape]}`"""
        shares, size, found = self._current(), len(self.losses), {}
        with torch.no_grad(), _in_full(self._norms):
            for name, p in self._weights.items():
                rows = summed(shares[name]) if name in shares else p.new_zeros(size, *p.shape)
                found[name] = rows.reshape(size, *p.shape).to(p)
        return found


class Clipped(NamedTuple):
    total: dict[str, Tensor]
    norms: Tensor
    losses: Tensor


def _in_full(tensor: Tensor) -> torch.autocast:
    kind = tensor.device.type
    return torch.autocast(kind if torch.amp.is_autocast_available(kind) else "cpu", enabled=False)
