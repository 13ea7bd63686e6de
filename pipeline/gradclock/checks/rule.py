"""The one rule for "the same gradient", for runs, `compare` and the functions."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from gradclock.checks.agreement import Agreement
from gradclock.checks.difference import Difference, Tolerance
from gradclock.errors import Wrong

SINGLE = Tolerance(1e-4, 1e-6)
DOUBLE = Tolerance(1e-5, 1e-7)  # not tighter, as many models compute their loss in float32
WITHOUT_FLOAT64 = Tolerance(3e-3, 1e-5)
REDUCED = Tolerance(3e-2, 1e-3)  # between two calls at the same reduced precision
ROUGH = 0.1  # rounding can flip a ReLU, and so explain an error up to this, on the whole


def rounding_of(tensors: Iterable[Tensor]) -> float:
    """The rounding step of the coarsest type among a model's tensors."""
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return max((torch.finfo(dtype).eps for dtype in types), default=0.0)


def strictest(rounding: float) -> Tolerance:
    return DOUBLE if rounding < 1e-10 else SINGLE


def loosest(rounding: float) -> Tolerance:
    return WITHOUT_FLOAT64 if rounding < 1e-6 else Tolerance(4 * rounding, rounding)


def judge(
    first: Difference,
    rounding: float,
    in_float64: Callable[[], Difference],
    elsewhere: Callable[[Tolerance], Iterable[Difference]] = lambda _: (),
    amplified: bool = False,
) -> Agreement:
    """Raise `Wrong` unless the difference is nothing but rounding.

    A loose match gets a second look `in_float64`. Where that cannot run, each tensor must be close
    on this batch or `elsewhere`: a ReLU flips on some batches, and a mistake shows on all.
    `amplified` is for an update, as Adam blows up the rounding in a gradient that should be zero.
    """
    tolerance = strictest(rounding)
    if first.within(tolerance):
        return Agreement(first.whole, tolerance.close)
    if tolerance is DOUBLE or (first.whole > ROUGH and not amplified):
        raise Wrong(first.worst(tolerance))
    try:
        second = in_float64()
    except Wrong:
        raise
    except Exception:  # the model, the method or the device has no float64, or no room for it
        tolerance = loosest(rounding)
        others = [d.errors(tolerance) for d in elsewhere(tolerance) if not d.why_vacuous()]
        if np.min([first.errors(tolerance), *others], axis=0).max() > tolerance.close:
            raise Wrong(
                first.worst(tolerance) + (", and as far off on other batches" if others else "")
            ) from None
        note = f"A loose match that float64 could not settle, held to {tolerance.close:.1g}."
        return Agreement(first.whole, tolerance.close, [note])
    if not second.within(DOUBLE):
        raise Wrong(f"{second.worst(DOUBLE)}, even in float64")
    return Agreement(first.whole, DOUBLE.close, ["A loose match, settled in float64."])


def beyond_spread(
    difference: Difference, tolerance: Tolerance, twice: Callable[[], Difference]
) -> Difference:
    """Excuse a tensor that is within four times of how far the reference differs from itself."""
    spread, excused = np.zeros_like(difference.norms[0]), difference
    for attempt in range(6):
        if excused.within(tolerance) or (attempt == 2 and not spread.any()):
            break
        spread = np.maximum(spread, twice().norms[0])
        excused = difference.excusing(4 * spread, tolerance)
    return excused


def is_mostly_spread(difference: Difference) -> bool:
    """Whether most of the result lies in tensors that were excused a gross error."""
    if difference.excused is None:
        return False
    off, expected, _ = difference.norms
    gross = np.logical_and(difference.excused, off > ROUGH * expected)
    return bool((expected[gross] ** 2).sum() > (expected**2).sum() / 2)
