"""Times, ratios, slopes and verdicts. Each interval is a t-interval over the workers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median, variance

import numpy as np
from scipy.special import stdtrit

from gradclock.results.outcomes import Role, Verdict
from gradclock.results.records import LEAST_MEAN, MOST_MEAN, PHASES, SUSTAINED, Row, Sample

SAME_WITHIN = 0.03
NOISY = "two copies of the baseline differed"
Blocks = dict[int, dict[int, float]]  # worker -> round -> seconds per call


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def apply(self, function: Callable[[float], float]) -> "Estimate":
        low, high = sorted((function(self.low), function(self.high)))
        return Estimate(function(self.value), low, high)


@dataclass(frozen=True)
class Ratio(Estimate):
    """One time over another. `noise` is how far a control strayed, as a log ratio."""

    verdict: Verdict
    paired: bool
    noise: float
    sure_low: float  # the low end of the 99% interval

    def scaled(self, factor: float) -> "Ratio":
        """The ratio times a known factor, with the verdict that this one has."""
        value, low, high, sure_low = (
            factor * x for x in (self.value, self.low, self.high, self.sure_low)
        )
        centre = math.log(value)
        verdict = _verdict(centre, centre - math.log(low), centre - math.log(sure_low), self.noise)
        return Ratio(value, low, high, verdict, self.paired, self.noise, sure_low)

    def exceeds(self, limit: float) -> bool:
        """Whether the ratio is above `limit` by more than chance or the noise can explain."""
        if self.noise == math.inf:  # a gate must not open because its control failed
            return self.sure_low > limit
        beyond_noise = math.log(self.low / limit) > self.noise
        return self.verdict == Verdict.SLOWER and self.sure_low > limit and beyond_noise


def _half_width(error: float, freedom: float, level: float) -> float:
    return float(stdtrit(freedom, (1 + level) / 2)) * error


def mean_interval(values: Sequence[float]) -> Estimate:
    centre = fmean(values)
    half = _half_width(math.sqrt(variance(values) / len(values)), len(values) - 1, 0.95)
    return Estimate(centre, centre - half, centre + half)


def _verdict(centre: float, half: float, sure: float, noise: float) -> Verdict:
    """From a log ratio, and half the widths of its 95% and 99% intervals."""
    if math.exp(centre - half) >= 1 - SAME_WITHIN and math.exp(centre + half) <= 1 + SAME_WITHIN:
        return Verdict.SAME if noise <= math.log1p(SAME_WITHIN) else Verdict.UNCLEAR
    if abs(centre) > sure and abs(centre) - half > noise:
        return Verdict.FASTER if centre < 0 else Verdict.SLOWER
    return Verdict.UNCLEAR


def _judge(
    centre: float, error: float, freedom: float, noise: float, paired: bool, doubt: float
) -> Ratio:
    half, sure = (doubt + _half_width(error, freedom, level) for level in (0.95, 0.99))
    value, low, high, sure_low = map(
        math.exp, (centre, centre - half, centre + half, centre - sure)
    )
    return Ratio(value, low, high, _verdict(centre, half, sure, noise), paired, noise, sure_low)


def _paired_logs(top: Blocks, bottom: Blocks) -> list[float]:
    """For each worker, the median log ratio of blocks from the same round."""
    logs = []
    for worker in sorted(top.keys() & bottom.keys()):
        ours, theirs = top[worker], bottom[worker]
        if rounds := ours.keys() & theirs.keys():
            logs.append(median(math.log(ours[r] / theirs[r]) for r in rounds))
    return logs


def _levels(series: Sequence[dict[int, float]]) -> list[float]:
    """The log times of cases that took turns in one worker, less each round's own speed.

    It is a median polish. That starts from ratios to the case with the most rounds, or the slow
    cases would outvote it on the speed of the few rounds that they play.
    """
    rounds = sorted(set[int]().union(*series))
    logs = np.log([[times.get(r, math.nan) for r in rounds] for times in series])
    levels = np.nanmedian(logs - logs[np.isfinite(logs).sum(1).argmax()], axis=1)
    for _ in range(2):
        levels = np.nanmedian(logs - np.nanmedian(logs - levels[:, None], axis=0), axis=1)
    return levels.tolist()


def _worker_logs(blocks: Blocks) -> list[float]:
    return [math.log(median(rounds.values())) for rounds in blocks.values()]


def unpaired_ratio(top: Blocks, bottom: Blocks, noise: float = 0.0, doubt: float = 0.0) -> Ratio:
    """Welch's interval, for times that were not taken in turns."""
    sides = _worker_logs(top), _worker_logs(bottom)
    spreads = [max(variance(side), 1e-24) / len(side) for side in sides]
    parts = sum(spread**2 / (len(side) - 1) for spread, side in zip(spreads, sides, strict=True))
    centre = fmean(sides[0]) - fmean(sides[1])
    return _judge(centre, math.sqrt(sum(spreads)), sum(spreads) ** 2 / parts, noise, False, doubt)


class Timings:
    """The statistics of one job's samples.

    With `joint`, ratios come from one fit for each worker, so that they agree with each other.
    Without, each is the median for its own pair.
    """

    def __init__(self, rows: Iterable[Row], samples: Iterable[Sample], joint: bool = True) -> None:
        self._joint = joint
        self._blocks: dict[tuple[int, str, Role], Blocks] = defaultdict(lambda: defaultdict(dict))
        in_a_row: dict[tuple[int, Role, int], list[Sample]] = defaultdict(list)
        for s in samples:
            self._blocks[s.case, s.phase, s.role][s.worker][s.round] = s.seconds
            if s.phase == SUSTAINED:
                in_a_row[s.case, s.role, s.worker].append(s)
        for (case, role, worker), some in in_a_row.items():
            mean = fmean([s.seconds for s in some], [s.calls for s in some])
            self._blocks[case, "total", role][worker] = {-1: mean}
        self._noise: dict[int, float] = {}
        for row in rows:
            logs = _paired_logs(self.blocks(row, role=Role.CONTROL), self.blocks(row))
            if len(logs) > 1:
                self._noise[row.group] = max(self._noise.get(row.group, 0), abs(fmean(logs)))

    @cached_property
    def _fits(self) -> dict[int, dict[tuple[int, bool], float]]:
        """Each case's level, by worker. Calls in a row, which are round -1, are fitted apart."""
        together: dict[tuple[int, bool], dict[tuple[int, Role], dict[int, float]]] = {}
        for (case, phase, role), blocks in self._blocks.items():
            for worker, times in blocks.items() if phase == "total" else ():
                together.setdefault((worker, -1 in times), {})[case, role] = times
        fits: dict[int, dict[tuple[int, bool], float]] = defaultdict(dict)
        for place, series in together.items():
            for (case, role), level in zip(series, _levels(list(series.values())), strict=True):
                if role == Role.CASE:
                    fits[case][place] = level
        return fits

    def blocks(self, row: Row, phase: str = "total", role: Role = Role.CASE) -> Blocks:
        return self._blocks.get((row.case, phase, role), {})

    def seconds(self, row: Row, phase: str = "total") -> list[float]:
        return [time for rounds in self.blocks(row, phase).values() for time in rounds.values()]

    def median(self, row: Row, phase: str = "total") -> float | None:
        times = self.seconds(row, phase)
        return median(times) if times else None

    def noise(self, row: Row) -> float:
        """How far the control of the row's group was from its baseline, as a log ratio.

        Without a control the noise is unknown, and counts as endless.
        """
        return self._noise.get(row.group, math.inf)

    def doubt(self, row: Row) -> float:
        """How far rare, slow steps could move the row's time, as a log ratio."""
        return math.log((self.median(row, MOST_MEAN) or 1) / (self.median(row, LEAST_MEAN) or 1))

    def time(self, row: Row, phase: str = "total") -> Estimate:
        """The median block, within the interval of the workers' medians."""
        middle = median(self.seconds(row, phase))
        span = mean_interval(_worker_logs(self.blocks(row, phase))).apply(math.exp)
        wider = math.exp(self.doubt(row))
        return Estimate(middle, min(span.low, middle) / wider, max(span.high, middle) * wider)

    def ratio(self, top: Row, bottom: Row, phase: str = "total", over: str = "") -> Ratio:
        """`top`'s time in `phase` over `bottom`'s (in the phase `over`, if that is given)."""
        ours, theirs = self.blocks(top, phase), self.blocks(bottom, over or phase)
        noise = max(self.noise(top), self.noise(bottom))
        doubt = self.doubt(top) + self.doubt(bottom)
        if self._joint and phase == (over or phase) == "total":
            upper, lower = self._fits[top.case], self._fits[bottom.case]
            logs = [upper[place] - lower[place] for place in upper if place in lower]
        else:
            logs = _paired_logs(ours, theirs)
        if len(logs) < 2:
            return unpaired_ratio(ours, theirs, noise, doubt)
        error = math.sqrt(variance(logs) / len(logs))
        return _judge(fmean(logs), error, len(logs) - 1, noise, True, doubt)

    def line(self, rows: Sequence[Row], phase: str = "total") -> tuple[Estimate, Estimate] | None:
        """Fit time = fixed + slope x batch size in each worker; return (fixed, slope).

        Points weigh by their relative error, so that the largest batch does not set the fixed cost.
        """
        blocks = [self.blocks(row, phase) for row in rows]
        sizes = [row.batch_size for row in rows]
        workers = [w for w in blocks[0] if all(w in b for b in blocks)] if blocks else []
        if len(set(sizes)) < 2 or len(workers) < 2:
            return None
        fits = []
        for worker in workers:
            times = np.array([median(b[worker].values()) for b in blocks])
            fits.append(np.polyfit(sizes, times, 1, w=1 / times).tolist())
        return mean_interval([f[1] for f in fits]), mean_interval([f[0] for f in fits])

    def drift(self, row: Row) -> float | None:
        """Late blocks' time over early ones' within a worker, where surely 10% or more apart."""
        logs = []
        for rounds in self.blocks(row).values():
            times = [rounds[r] for r in sorted(rounds)]
            if third := len(times) // 3:
                logs.append(math.log(median(times[-third:]) / median(times[:third])))
        if len(logs) < 3:
            return None
        change = mean_interval(logs).apply(math.exp)
        return change.value if change.low > 1.1 or change.high < 1 / 1.1 else None


def summarise(rows: Sequence[Row], samples: Iterable[Sample]) -> list[str]:
    """Fill in the statistics, and return warnings. A group's first `ok` row is its baseline."""
    timings = Timings(rows, samples)
    baselines: dict[int, Row] = {}
    warnings = []
    for row in (row for row in rows if row.ok):
        row.median_s = timings.time(row).value
        for phase in (*PHASES, "convert"):
            setattr(row, f"{phase}_s", timings.median(row, phase))
        if row.samples_per_call:
            row.samples_per_s = row.samples_per_call / row.median_s
        where = f"{row.workload} on {row.device}"
        if row.samples_per_call:  # or a script's batch is not known
            where += f" at batch {row.batch_size}"
        baseline = baselines.setdefault(row.group, row)
        if baseline is row:
            row.ratio, row.ratio_low, row.ratio_high, row.verdict = 1.0, 1.0, 1.0, Verdict.BASELINE
            if (noise := math.expm1(timings.noise(row))) == math.inf:
                warnings.append(
                    f"{where}: no control ran, so the noise is unknown and no verdict is given."
                )
            elif noise > SAME_WITHIN:
                warnings.append(
                    f"{where}: {NOISY} by {noise:.0%}, so smaller differences are unclear. "
                    "Quieten the machine or raise seconds=."
                )
        else:
            ratio = timings.ratio(row, baseline)
            row.ratio, row.ratio_low, row.ratio_high = ratio.value, ratio.low, ratio.high
            row.verdict = ratio.verdict
        if drift := timings.drift(row):
            warnings.append(
                f"{where}: the time of {row.method} drifted to {drift:.2f}× within each worker. "
                "Look for state that grows between calls, or for a device that is heating up."
            )
    return warnings
