"""What becomes of each layer's share: whole gradients, or only their norms."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradclock.methods.layerwise.pool import Pool
from gradclock.methods.layerwise.rules import Gradient

_CHUNK_BYTES = 1 << 21


class Share(NamedTuple):
    """One use of one parameter."""

    gradient: Gradient
    ghost: Callable[[Any, Tensor, Tensor], Tensor | None] | None
    layer: Any
    x: Tensor
    g: Tensor


class Gradients:
    def __init__(self, parameters: dict[str, Tensor], size: int, pool: Pool) -> None:
        self.parameters, self.size, self.pool = parameters, size, pool
        self.found: dict[str, Tensor] = {}

    def expect(self, name: str) -> None:
        """Called during forward, once for each use of the parameter."""

    def add(self, name: str, share: Share) -> None:
        if name in self.found:
            self.found[name] += share.gradient(share.layer, share.x, share.g, None)
        else:
            out = self.pool.lease(name, self.size, self.parameters[name])
            self.found[name] = share.gradient(share.layer, share.x, share.g, out)

    def result(self) -> dict[str, Tensor]:
        found = self.found
        return {
            name: found[name] if name in found else p.new_zeros(self.size, *p.shape)
            for name, p in self.parameters.items()
        }


class GhostNorms:
    """Forms gradients only where that is cheaper, and then a few samples at a time."""

    def __init__(self, parameters: dict[str, Tensor], size: int) -> None:
        self.parameters, self.size = parameters, size
        self.uses: Counter[str] = Counter()
        self.waiting: dict[str, list[Share]] = {}
        self.squares: list[Tensor] = []

    def expect(self, name: str) -> None:
        self.uses[name] += 1

    def add(self, name: str, share: Share) -> None:
        if self.uses[name] > 1:  # the norm of a sum needs all its terms
            self.waiting.setdefault(name, []).append(share._replace(g=share.g.clone()))
            return
        square = share.ghost(share.layer, share.x, share.g) if share.ghost else None
        self.squares.append(self._formed(name, [share]) if square is None else square)

    def _formed(self, name: str, shares: list[Share]) -> Tensor:
        parameter = self.parameters[name]
        step = max(1, _CHUNK_BYTES * (1 if parameter.is_cpu else 64) // max(parameter.nbytes, 1))
        norms = []
        for start in range(0, self.size, step):
            rows = slice(start, start + step)
            total, *rest = (s.gradient(s.layer, s.x[rows], s.g[rows], None) for s in shares)
            total = sum(rest, total)
            norms.append(torch.linalg.vector_norm(total.reshape(len(total), -1), dim=1))
        return (torch.cat(norms) if len(norms) > 1 else norms[0]).square()

    def result(self) -> Tensor:
        squares = self.squares + [self._formed(*waiting) for waiting in self.waiting.items()]
        if not squares:
            return next(iter(self.parameters.values())).new_zeros(self.size)
        return torch.stack(squares).sum(0).clamp_min(0).sqrt()
