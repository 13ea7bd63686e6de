"""Numbers as people read them."""

import math

from gradclock.results.stats import Estimate, Ratio


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def _scaled(value: float | None, steps: dict[str, float], digits: int) -> str:
    if value is None:
        return ""
    rounded = abs(float(f"{value:.{digits}g}"))
    unit = next((unit for unit, size in steps.items() if rounded >= size), list(steps)[-1])
    return f"{number(value / steps[unit], digits)} {unit}".strip()


def seconds(value: float | None, digits: int = 3) -> str:
    if value == 0:
        return "0"
    return _scaled(value, {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}, digits)


def size(value: float | None, digits: int = 3) -> str:
    if value is not None and value < 1000:
        return f"{value:.0f} B"
    return _scaled(value, {"GB": 1e9, "MB": 1e6, "kB": 1e3}, digits)


def count(value: float | None) -> str:
    return _scaled(value, {"G": 1e9, "M": 1e6, "k": 1e3, "": 1}, 3)


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.0e}".replace("e-0", "e-") if value else "0"


def interval(estimate: Estimate) -> str:
    return f"{number(estimate.low)} to {number(estimate.high)}"


def doubt(estimate: Estimate) -> str:
    unpaired = ", unpaired" if isinstance(estimate, Ratio) and not estimate.paired else ""
    return f"95% interval {interval(estimate)}{unpaired}"


def factor(share: float) -> str:
    """Of one time over another. A small one is turned over, to be readable."""
    return f"{number(1 / share)}× faster" if share < 0.5 else f"{number(share)}×"


def ratio(estimate: Estimate, of_what: str = "") -> str:
    return f"{number(estimate.value)}×{of_what} ({doubt(estimate)})"


def agreement(rel_error: float | None) -> str:
    """Of two gradients."""
    return f"differ by {error(rel_error)} of their size" if rel_error else "are identical"


def span(estimate: Estimate) -> str:
    value, low, high = map(seconds, (estimate.value, estimate.low, estimate.high))
    return f"{value} (95% interval {low} to {high})"
