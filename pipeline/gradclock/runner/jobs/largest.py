"""The search for the largest batch that fits, each try in a fresh worker."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradclock.errors import BadInput
from gradclock.results.memory import Addition
from gradclock.results.outcomes import Status
from gradclock.results.run_record import LargestBatch, SizeTried
from gradclock.runner.cases import PlannedCase, Sampling
from gradclock.runner.progress import say
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.workers.processes import Worker, Zygote
from gradclock.runner.workers.requests import BeginLoop, Failure, FollowGrowth, ReachPeak

FIRST, LARGEST = 8, 1 << 24
_CLOSE = 1.06  # the search ends once a batch so much larger does not fit
_ALIKE = 1.02  # times the least peak
_APART = 1.2  # two sizes, for a line through them
_AIM = 0.975  # of the predicted size
_FURTHEST = 32  # times the largest that fitted
_MOST_TRIES, _EPOCHS = 16, 20
_STEPS, _VALIDATING = 1000, 20  # at most; and times `seconds`, for those and for a validation


def _reaches(peaks: Mapping[int, int], limit: float) -> float:
    """The size at the limit, by a line through the two peaks that are nearest to it.

    Small batches may share one peak, such as that of the start-up, which tells nothing.
    """
    flat = [size for size in peaks if peaks[size] < _ALIKE * min(peaks.values())]
    if len(flat) > 1:
        peaks = {size: peak for size, peak in peaks.items() if size not in flat} | {0: 0}
    sizes = sorted(peaks, key=lambda size: (not size, abs(peaks[size] - limit)))
    for other in sizes[1:]:
        slope = (peaks[sizes[0]] - peaks[other]) / (sizes[0] - other)
        if slope > 0 and max(other, sizes[0]) > _APART * min(other, sizes[0]):
            return sizes[0] + (limit - peaks[sizes[0]]) / slope
    return math.inf


def _predicted(tried: Sequence[SizeTried], limit: float) -> float:
    """The first steps and what follows them, such as a validation, each have their own line."""
    early = {each["batch_size"]: each["first_bytes"] for each in tried if each["peak_bytes"]}
    late = {
        each["batch_size"]: each["peak_bytes"]
        for each in tried
        if each["peak_bytes"] > _ALIKE * each["first_bytes"]
    }
    return min(_reaches(early, limit), _reaches(late, limit))


def next_size(tried: Sequence[SizeTried], limit: float) -> int | None:
    """None once the answer is known."""
    low = max((t["batch_size"] for t in tried if t["fits"]), default=0)
    high = min((t["batch_size"] for t in tried if not t["fits"]), default=math.inf)
    enough = max(low + 1, math.floor(_CLOSE * low))
    if high <= enough or low >= LARGEST:
        return None
    if not low:
        return FIRST if high == math.inf else max(1, int(high) // 4)
    size = min(_AIM * _predicted(tried, limit), _FURTHEST * low, LARGEST)
    if len(tried) == 1:
        size = 8 * low
    if size >= high:  # the line was wrong there
        size = math.sqrt(low * high)
    return max(enough, min(int(size), math.ceil(high / _CLOSE) if high < math.inf else LARGEST))


class Search:
    """`planned.memory` is the limit, or infinite for what its device has free."""

    def __init__(self, zygote: Zygote, planned: PlannedCase, sampling: Sampling) -> None:
        self.zygote, self.planned, self.sampling = zygote, planned, sampling
        self.limit, self.device = planned.memory, planned.case.device
        self.all_samples = 0  # once a batch has held them all
        self.has_epoch_ends, self.epochs = False, 0

    def _try(self, size: int) -> SizeTried:
        planned = replace(self.planned.changed(batch_size=size), memory=self.limit)
        seconds = _VALIDATING * self.sampling.seconds
        try:
            with scratch_folder() as scratch, Worker(self.zygote, self.sampling) as worker:
                begun = worker.ask(BeginLoop(planned, scratch / "sandbox"))
                peak = worker.ask(ReachPeak(_STEPS, seconds / 4, seconds, _EPOCHS))
        except Failure as failure:
            if failure.status != Status.OUT_OF_MEMORY and size <= FIRST:
                raise BadInput(failure.in_full()) from None
            is_full = failure.status == Status.OUT_OF_MEMORY
            why = "" if is_full else failure.reason.strip().splitlines()[-1]
            return SizeTried(batch_size=size, fits=False, peak_bytes=0, first_bytes=0, failure=why)
        if begun.device != self.device and self.planned.memory < math.inf:
            raise BadInput(
                f"memory= cannot be applied to {begun.device}, which {planned.target.label} picks "
                "by itself. Pass it {device} after --, and set device=. Or leave memory= out."
            )
        self.device, self.limit = begun.device, min(self.limit, peak.available)
        fits = peak.nbytes <= self.limit
        if fits:
            self.has_epoch_ends, self.epochs = peak.has_epoch_ends, peak.epochs
            self.all_samples = begun.batch_size * (begun.period == 1 and begun.batch_size < size)
        return SizeTried(
            batch_size=size, fits=fits, peak_bytes=peak.nbytes, first_bytes=peak.before, failure=""
        )

    def _growing(self, size: int) -> list[Addition]:
        """It may take all that is free, as it goes on for longer than a try."""
        planned = replace(self.planned.changed(batch_size=size), memory=math.inf)
        try:
            with scratch_folder() as scratch, Worker(self.zygote, self.sampling) as worker:
                worker.ask(BeginLoop(planned, scratch / "sandbox"))
                return worker.ask(FollowGrowth(self.sampling.seconds)).growing
        except Failure as failure:
            raise BadInput(
                f"With a batch of {size:,}, in a longer run: {failure.in_full()}"
            ) from None

    def run(self) -> LargestBatch:
        tried: list[SizeTried] = []
        while len(tried) < _MOST_TRIES and not self.all_samples:
            if (size := next_size(tried, self.limit)) is None:
                break
            tried.append(self._try(size))
            say(f"  Batch {size:,} {'fits' if tried[-1]['fits'] else 'does not fit'}")
        label, fitted = self.planned.target.label, [t["batch_size"] for t in tried if t["fits"]]
        if not fitted:
            raise BadInput(
                f"batch_size=max found nothing: {label} does not fit with a batch of 1. Raise "
                "memory=, or see what holds it or grows with `gradclock explain`."
            )
        if max(fitted) >= LARGEST:
            raise BadInput(
                f"batch_size=max found no end: {label} fits with a batch of {LARGEST:,}, so it "
                "seems to ignore that size. Check where it is used."
            )
        growing = self._growing(fitted[0])  # where steps are cheap
        return LargestBatch(
            workload=label,
            device=self.device,
            args=self.planned.case.args,
            batch_size=self.all_samples or max(fitted),
            limit_bytes=int(self.limit),
            has_all_samples=bool(self.all_samples),
            has_epoch_ends=self.has_epoch_ends or not self.planned.target.is_script,
            epochs=self.epochs if self.planned.target.is_script else 0,
            tried=tried,
            growth_bytes=sum(each.rate for each in growing if each.most is None),
            filling_bytes=sum(each.most or 0 for each in growing),
        )
