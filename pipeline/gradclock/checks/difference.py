"""How far one gradient is from another, tensor by tensor."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from gradclock.errors import Wrong
from gradclock.methods.problem import Gradients


@dataclass(frozen=True)
class Tolerance:
    close: float  # the error allowed in a tensor, relative to its norm
    negligible: float  # a tensor below this share of the whole gradient may be zero or absent


_PIECE = 1 << 18


@dataclass
class Difference:
    """Norms of the difference, the expected and the found tensor: shape (3, samples, tensors)."""

    names: list[str]
    norms: np.ndarray
    undefined: np.ndarray  # (samples, tensors): where the expected one is not finite
    excused: np.ndarray | None = None  # (samples, tensors): within the reference's own spread

    def excusing(self, allowed: np.ndarray, tolerance: Tolerance) -> "Difference":
        off = self.errors(tolerance) > tolerance.close
        return replace(self, excused=off & (self.norms[0] <= allowed))

    @property
    def loose(self) -> list[str]:
        return [] if self.excused is None else list(compress(self.names, self.excused.any(0).flat))

    def why_vacuous(self) -> str:
        """Why no result could have failed, or nothing. Some samples may be ignored ones, at 0/0."""
        if self.undefined.any(1).all():
            return f"is not finite for {self.names[self.undefined[0].argmax()]}"
        return "" if self.norms[1].any() else "is zero"

    @property
    def whole(self) -> float:
        difference, expected, _ = np.sqrt((self.norms**2).sum((1, 2)))
        return float(difference / expected) if expected else float("inf") if difference else 0.0

    def errors(self, tolerance: Tolerance) -> np.ndarray:
        difference, expected, found = self.norms
        scale = np.sqrt((expected**2).sum() / len(expected))
        size = np.maximum(expected, found)
        matters = size > tolerance.negligible * scale
        matters = matters if self.excused is None else matters & ~self.excused
        return np.where(matters, difference / np.where(matters, size, 1), 0)

    def within(self, tolerance: Tolerance) -> bool:
        return bool(self.errors(tolerance).max() <= tolerance.close)

    def worst(self, tolerance: Tolerance) -> str:
        errors = self.errors(tolerance)
        row, column = np.unravel_index(errors.argmax(), errors.shape)
        sample = f" of sample {row}" if len(errors) > 1 else ""
        empty = "" if self.norms[2, row, column] else " (zero or missing)"
        return f"{self.names[column]}{sample} is {100 * errors.max():.3g}% off{empty}"


def _norm(tensor: Tensor, minus: Tensor | None = None) -> float:
    """A piece at a time, so that the check needs little memory."""
    pieces, total = tensor.reshape(-1).split(_PIECE), 0.0
    others = [None] * len(pieces) if minus is None else minus.reshape(-1).split(_PIECE)
    for piece, other in zip(pieces, others, strict=True):
        piece = piece.to(torch.promote_types(piece.dtype, torch.float32))
        piece = piece if other is None else piece - other.to(piece.device)
        norm = float(torch.linalg.vector_norm(piece))
        if not 1e-12 < norm < 1e12 and piece.any():  # squares would leave float32's range
            norm = float(torch.linalg.vector_norm(piece.cpu().double()))
        total += norm * norm
    return total**0.5


def _norms(name: str, found: Tensor | None, expected: Tensor | None) -> tuple[float, float, float]:
    found, expected = (t if t is None else t.detach().to_dense() for t in (found, expected))
    found_norm, expected_norm = (0.0 if t is None else _norm(t) for t in (found, expected))
    if not np.isfinite(expected_norm):
        return 0.0, np.nan, 0.0
    if not np.isfinite(found_norm):
        raise Wrong(f"{name} is not finite")
    if found is None or expected is None:
        return found_norm + expected_norm, expected_norm, found_norm
    if found.shape != expected.shape:
        raise Wrong(f"{name} has shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    return _norm(found, expected), expected_norm, found_norm


def difference_of(found: Iterable[Gradients], expected: Iterable[Gradients]) -> Difference:
    """Compare a sample at a time, so that the reference is never held whole."""
    names: list[str] = []
    table = []
    for got, wanted in zip(found, expected, strict=True):
        names = list(wanted)
        table.append([_norms(name, got.get(name), wanted[name]) for name in names])
    norms = np.array(table).reshape(len(table), len(names), 3).transpose(2, 0, 1)
    return Difference(names, np.where(np.isnan(norms), 0, norms), np.isnan(norms[1]))


def thinned(tensor: Tensor, most: int) -> Tensor:
    """Evenly spaced values. The step is odd, so that they come from all columns."""
    return tensor.to_dense().flatten()[:: 1 + 2 * (tensor.numel() // most)].clone()
