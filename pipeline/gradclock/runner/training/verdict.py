"""From a follower's measures and the control's, whether the follower trains alike."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

import numpy as np

from gradclock.runner.training.messages import (
    MOST_NAMED,
    Clipping,
    Deviation,
    Difference,
    Followed,
    Holds,
    Measure,
    Part,
    Shares,
)

CONFIRMING = 32  # updates for which the control must stay with the leader after a difference
_SPREAD = 3  # times the control's error is still rounding
_LEAST_REPEATED = 4
_AFTER_TRIAL = 4  # updates in which a difference is the trial skip's own doing
# The error that is always allowed, and the one that fails in a single update. Between the two an
# error must come again, as rounding can flip a ReLU and so move one correct gradient that far.
_LIMITS = {
    Part.START: (1e-5, 1e-5),
    Part.WEIGHT: (1e-4, 1e-4),
    Part.STATE: (2e-4, 1e-2),
    Part.GRADIENT: (2e-4, 0.3),
    Part.SCALE: (1e-3, 1e-3),
    Part.CLIPPED: (0.01, math.inf),
    Part.READOUT: (0.05, 0.05),
}
_LOSS = 1e-5  # a flip does not move the loss, so beside such a loss one update is enough
_STRAYED = 1e-2  # a control's loss is not this far off by rounding
_OTHER_BATCH = 1e-3
_MOST = 0.5  # of a column's values. Fewer may be slightly off by the rounding of a last digit.
_VARIES = "{}, but the original's varies too, by itself or with rounding"
_NONE_OFF = Shares.at_every_limit(0.0)
Key = tuple[Part, str]


class Trail:
    """All that one follower has measured so far."""

    def __init__(self) -> None:
        self.measures: dict[Key, dict[int, Measure]] = defaultdict(dict)  # by update
        self.last = Followed()
        self.difference: Difference | None = None
        self.doubt: Difference | None = None
        self.after_trial: Difference | None = None  # that was put down to the trial skip
        self.only_state: set[str] = set()  # the buffers and averages that differ, if no more does
        self.lost_at = self.unsure_at = self.trial_at = self.informative = 0
        self.draws_otherwise = False

    def extend(self, followed: Followed) -> None:
        for measure in followed.measures:
            if not math.isnan(measure.error):
                self.measures[measure.part, measure.name][measure.place.update] = measure
        self.last, self.difference = followed, self.difference or followed.difference
        self.lost_at = self.lost_at or followed.lost_at
        self.doubt, self.trial_at = self.doubt or followed.doubt, self.trial_at or followed.trial_at
        self.unsure_at = self.unsure_at or followed.unsure_at
        self.draws_otherwise |= followed.draws_otherwise
        self.informative += followed.informative

    def error(self, key: Key, update: int) -> float:
        measure = self.measures.get(key, {}).get(update)
        return measure.error if measure else 0.0

    @property
    def has_caught_up(self) -> bool:
        """Whether it differed only in buffers and averages, and ends with the same ones."""
        lacking = self.last.missing_at_end
        return bool(self.only_state) and lacking is not None and self.only_state.isdisjoint(lacking)

    def gradient_errors(self) -> dict[int, list[float]]:
        errors = defaultdict(list)
        for (part, _), series in self.measures.items():
            for update, measure in series.items() if part == Part.GRADIENT else ():
                errors[update].append(measure.error)
        return errors

    def typical_error(self) -> float:
        """Of a tensor's gradient in an update."""
        return median([e for errors in self.gradient_errors().values() for e in errors] or [0.0])


def _described(measure: Measure, trail: Trail) -> Difference:
    name, off = f"`{measure.name}`", f"{100 * measure.error:.3g}% off"
    off = off if math.isfinite(measure.error) else "far off, or not finite"
    if measure.part == Part.START:
        reason = f"{name} starts from other values"
    elif measure.part == Part.READOUT:
        reason = f"{name} reads or saves other values"
    elif measure.part == Part.SCALE:
        reason = f"the gradient's size is {off}, as after other clipping"
    elif measure.part == Part.CLIPPED:
        reason = f"the size that {measure.name} finds is {off}"
    elif measure.part != Part.GRADIENT:
        reason = f"the change in {name} since the last update is {off}"
        if measure.is_absent:
            reason = f"it has nothing like {name}, which the original keeps up to date"
    else:
        reason = (
            f"{name} gets no gradient" if measure.is_absent else f"the gradient of {name} is {off}"
        )
    if trail.error((Part.BATCH, ""), measure.place.update) > _OTHER_BATCH:
        reason = f"its loader gives another batch, and {reason}"
    return Difference(measure.place, reason)


def straying(control: Trail, rounding: float) -> Difference | None:
    """The first sign that a second copy of the original does not repeat the first."""
    signs = [control.difference] if control.difference else []
    for (part, _), series in control.measures.items():
        limit = {Part.START: 1e-3, Part.LOSS: max(_STRAYED, 30 * rounding)}.get(part, math.inf)
        for measure in (m for m in series.values() if m.error > limit):
            other = Difference(measure.place, f"the loss is {measure.error:.1%} off")
            signs.append(other if part == Part.LOSS else _described(measure, control))
            break
    worst = [m for (p, _), s in control.measures.items() if p == Part.GRADIENT for m in s.values()]
    gross = {u for u, errors in control.gradient_errors().items() if median(errors) > 0.3}
    if len(gross) > 1:  # one may be a flip
        first = [measure for measure in worst if measure.place.update == min(gross)]
        signs.append(_described(max(first, key=lambda measure: measure.error), control))
    return min(signs, default=None)


class _Spread:
    """How far rounding alone moves one measure, going by the control."""

    def __init__(self, control: Trail, key: Key, until: float) -> None:
        self.errors = {u: m.error for u, m in control.measures.get(key, {}).items() if u < until}
        self.usual = float(np.quantile(list(self.errors.values()) or [0.0], 0.9, method="higher"))

    def allowed(self, update: int, least: float) -> float:
        return max(least, _SPREAD * self.usual, _SPREAD * self.errors.get(update, 0))

    def outliers(self, least: float) -> int:
        return sum(error > max(least, _SPREAD * self.usual) for error in self.errors.values())


def _failures(trail: Trail, control: Trail, until: float, rounding: float) -> Iterator[Measure]:
    """The first measure of each tensor that rounding does not explain."""
    losses, least = _Spread(control, (Part.LOSS, ""), until), max(_LOSS, rounding)
    series = trail.measures.get((Part.LOSS, ""), {})
    other_loss = {u for u, measure in series.items() if measure.error > losses.allowed(u, least)}
    for key, series in trail.measures.items():
        if key[0] not in _LIMITS:
            continue
        spread, (close, gross) = _Spread(control, key, until), _LIMITS[key[0]]
        is_gradient = key[0] == Part.GRADIENT
        close = max(close, 2 * rounding) if is_gradient or key[0] == Part.SCALE else close
        off = [m for u, m in series.items() if m.error > spread.allowed(u, close)]
        if len(off) >= _LEAST_REPEATED + 2 * spread.outliers(close):
            yield off[0]
        yield from (measure for measure in off if measure.error > gross or measure.is_absent)
        for measure in (series[update] for update in other_loss & series.keys() if is_gradient):
            if measure.error > spread.allowed(measure.place.update, least):
                yield measure


def _precedence(measure: Measure) -> tuple[int, bool, Part, float]:
    """Causes come before their effects, and a missing gradient is the plainest."""
    has_no_gradient = measure.is_absent and measure.part == Part.GRADIENT
    return measure.place.update, not has_no_gradient, measure.part, -measure.error


def judge(trail: Trail, control: Trail, rounding: float) -> Difference | None:
    """The follower's first difference from the leader. `rounding` is the coarsest type's.

    It also notes on the trail whether only buffers and averages differ. A difference that the
    trial skip caused is none, and marks the trail as lost.
    """
    strays = straying(control, rounding)
    failures = [*_failures(trail, control, strays.place.update if strays else math.inf, rounding)]
    has_more = trail.difference or any(measure.part != Part.STATE for measure in failures)
    trail.only_state = set() if has_more else {measure.name for measure in failures}
    first = min(failures, key=_precedence, default=None)
    found = [trail.difference, _described(first, trail) if first else None]
    earliest = min(filter(None, found), key=lambda each: each.place, default=None)
    if earliest and trail.trial_at and 0 < earliest.place.update - trail.trial_at <= _AFTER_TRIAL:
        trail.lost_at, trail.after_trial = trail.trial_at, earliest
    return None if earliest and 0 < trail.lost_at <= earliest.place.update else earliest


def _exceeds(ours: Shares, control: Shares) -> bool:
    """Whether some values are clearly off or most are slightly, and the control's far less so."""
    is_shifted = ours.slight > max(_MOST, _SPREAD * control.faint)
    is_shifted |= ours.clear > _MOST and not control.clear
    return is_shifted or ours.clear > _SPREAD * control.slight


def _deviations(trail: Trail, control: Trail) -> Iterator[tuple[Path, Deviation, bool]]:
    """In its saved files, each with whether the original repeats what it has in that place."""
    for place, deviation in () if trail.lost_at else trail.last.deviations.items():
        by_itself = control.last.deviations.get(place)
        if _exceeds(deviation.shares, _NONE_OFF):
            is_repeated = _exceeds(deviation.shares, by_itself.shares if by_itself else _NONE_OFF)
            yield place[0], deviation, is_repeated


def other_file(trail: Trail, control: Trail) -> str:
    """How a saved file differs beyond its known weights. A skip may leave a log's sums short."""
    least = Holds.RESULT if trail.unsure_at else Holds.RECORD
    for _, deviation, is_repeated in _deviations(trail, control):
        if is_repeated and deviation.holds >= least:
            return deviation.reason
        if deviation.holds == Holds.WEIGHTS:
            return _VARIES.format(deviation.reason)
    return ""


def remarks_on_files(trail: Trail, control: Trail) -> str:
    """The differences that leave the verdict as it is, at most one more for each file."""
    by_file: dict[Path, str] = {}
    for file, deviation, is_repeated in _deviations(trail, control):
        if is_repeated:
            by_file.setdefault(file, deviation.reason)
        elif deviation.holds == Holds.RESULT:
            by_file.setdefault(file, _VARIES.format(deviation.reason))
    first = [*dict.fromkeys([*trail.last.saves_otherwise, *by_file.values()])][:MOST_NAMED]
    return ". ".join(text[0].upper() + text[1:] for text in first)


def lone_clipping(ours: Clipping, theirs: Clipping) -> tuple[str, bool]:
    """An idle call that only one side makes, and whether the other side may clip by hand."""
    for name in sorted((ours.called ^ theirs.called) - ours.acted - theirs.acted):
        who, other = ("it", theirs) if name in ours.called else ("the original", ours)
        return f"only {who} calls {name}", other.reads_gradients
    return "", False


def missed_branch(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """The line of a branch that only the new side has, and that it never took. Or nothing."""
    return next((line for code, line in new.items() if line and code not in old), "")
