"""Turns of a loop's steps. Each block is a mean over steps in a row, as training pays them."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from statistics import fmean

from gradclock.results.memory import Outlook
from gradclock.results.outcomes import Role, Status
from gradclock.results.records import SUSTAINED, UNCOUNTED, WARM_UP, Row, Sample
from gradclock.runner import placeholders
from gradclock.runner.cases import PlannedCase, Sampling
from gradclock.runner.ranks.world import shared_cores
from gradclock.runner.scheduler import beats
from gradclock.runner.scheduler.blocks import BLOCK_S, blocks_for, is_uneven, queued_blocks_for
from gradclock.runner.scheduler.pool import Copy, WorkerPool
from gradclock.runner.scheduler.queue import CaseQueue, Retry
from gradclock.runner.scheduler.repeats import Turns
from gradclock.runner.scheduler.room import ALONE, Room
from gradclock.runner.workers.requests import (
    BeginLoop,
    Begun,
    Failure,
    FollowGrowth,
    ReachPeak,
    Slot,
    Taken,
    TakeSteps,
    TimeCollections,
)

_EPOCH_SHARE = 1 / 200  # an epoch that takes less of the budget is timed whole
_FURTHER = 2  # times the timed steps, that run for the peak of memory where no epoch can be cut
_SOME_EPOCHS = (
    "An epoch's end is in the times of some cases of {}, and not of those whose epochs are too "
    "long. Raise budget= to time those whole too."
)


def _is_uncounted(begun: Begun, batch_size: int) -> bool:
    """Where a loader draws one index for a pass, the dataset may hand it a whole batch."""
    return not begun.samples or begun.samples / begun.ranks == begun.passes < batch_size


def first_row(planned: PlannedCase, begun: Begun) -> Row:
    """A script's row has the device, threads and batch that it was seen to use."""
    row = planned.row()
    row.device, row.threads, row.first_call_s = begun.device, begun.threads, begun.first_s
    row.ranks = begun.ranks
    if planned.target.is_script and "batch_size" not in placeholders.named_in(planned.target.argv):
        row.batch_size = begun.batch_size or begun.samples or row.batch_size
        row.samples_per_call = begun.samples or None
    elif planned.target.is_script and _is_uncounted(begun, row.batch_size):
        row.samples_per_call, row.note = row.batch_size * begun.passes * begun.ranks, UNCOUNTED
    else:
        row.samples_per_call = begun.samples if planned.target.is_script else row.batch_size
    return row


def mean_samples(counts: Sequence[int]) -> float:
    """For each step, or 0 if they cannot tell. Some steps may use a batch from before."""
    if all(counts):
        return fmean(counts or [0])
    fullest = [i for i, count in enumerate(counts) if count == max(counts)]
    fed = fullest if len(fullest) > 1 else [i for i, count in enumerate(counts) if count]
    return fmean(counts[fed[0] : fed[-1]]) if len(fed) > 1 else 0


def _start(copy: Copy) -> BeginLoop:
    return BeginLoop(copy.planned, copy.sandbox)


class StepTurns(Turns):
    """Loops that each go at their own pace, as the cases of a sweep do. Phases are timed too."""

    def __init__(self, queue: CaseQueue, sampling: Sampling, room: Room | None = None) -> None:
        super().__init__(queue, sampling)
        self.room = room or Room()
        self.blocks: dict[int, list[int]] = {}  # by case: the steps in each
        self.begun: dict[int, Begun] = {}  # by case
        self.periods: dict[int, Sequence[int]] = {}  # by case: the lengths of its loops
        self.rhythms: dict[int, beats.Rhythm] = {}  # by case
        self.peaks, self.peaks_wanted = Counter[int](), 1  # how often each case's is measured
        self.growth: dict[int, Outlook] = {}  # by case

    def _is_queued(self, case: int) -> bool:
        """Whether the case has started, and has a device or a loader that works while it rests."""
        return case in self.begun and (self.begun[case].device != "cpu" or self._workers(case) > 0)

    def _span(self, case: int) -> int:
        """The steps that a repeat times in a row. On a device each block stands by itself."""
        return sum(self.blocks.get(case, ())) // (2 if self._is_queued(case) else 1)

    def _whole(self, case: int, periods: Sequence[int]) -> int:
        """The longest of these periods of which a repeat times whole runs, or 0."""
        return max((p for p in periods if p and self._span(case) % p == 0), default=0)

    def period(self, case: int) -> int:
        """The longest of the case's loops that is timed whole, or 0."""
        return self._whole(case, self.periods.get(case, ()))

    def _beat(self, case: int) -> int:
        return self.rhythms[case].round if case in self.rhythms else 0

    def _rounds(self, case: int) -> list[int]:
        return beats.with_beat(self.periods.get(case, ()), self._beat(case))

    def _lead_in(self, case: int) -> int:
        """Untimed steps that fill a device's queue, and use up what a loader has ready.

        After one whole round it is as in training.
        """
        known = self.period(case), self._whole(case, [self._beat(case)])
        ahead = max(begun.ahead for begun in self.begun.values())
        return max(math.ceil(self.blocks[case][0] / 3), ahead, *known)

    def repeat(self, pool: WorkerPool, number: int, index: int) -> list[Sample]:
        """It is taken again if it shows a beat that its blocks did not keep."""
        before = {case: self._beat(case) for case in (c.id for c in self.queue.alive())}
        samples = self._all_copies(pool, number, index)
        for case in (c for c in before if before[c] != self._beat(c) and c in self.blocks):
            if not self._whole(case, [self._beat(case)]):
                self.blocks.clear()
            if not self.blocks or self._is_queued(case):
                raise Retry
        return samples

    def _all_copies(self, pool: WorkerPool, number: int, index: int) -> list[Sample]:
        slots = [Slot(planned, Role.CASE) for planned in self.queue.alive()]
        slots += [Slot(planned, Role.CONTROL) for planned in self.queue.controlled()]
        self.is_first = index == 0 and not self.begun
        shuffled = random.Random().sample(slots, len(slots))
        if self.room.holds(len(slots)):
            return self._side_by_side(list(map(pool.copy, shuffled)), number)
        self.queue.warn(ALONE)
        samples = []
        for slot in shuffled if self.blocks else slots:  # the first sets the blocks
            if slot.planned.id not in self.queue.failures:
                samples += self._side_by_side([copy := pool.copy(slot)], number)
                copy.worker.end()
        return samples

    def _side_by_side(self, copies: list[Copy], number: int) -> list[Sample]:
        """Start these copies, and let them take turns."""
        self.company = len(copies)
        for copy, begun in self.room.begin(copies, _start, len(copies)):
            if isinstance(begun, Failure):
                self._fail(copy, begun)
            else:
                self._note(copy.planned, begun)
                self.begun[copy.planned.id] = begun
                if warning := shared_cores(begun.ranks, begun.threads):
                    self.queue.warn(warning)
        self._note_split_batches()
        self.taken: dict[Copy, list[Taken]] = defaultdict(list)
        warm_up = self._warm_up(copies, number)
        self._plan_blocks(warm_up)
        samples: list[Sample] = []
        for turn in range(max(map(len, self.blocks.values()), default=0)):
            sizes = {case: some[turn] for case, some in self.blocks.items() if turn < len(some)}
            samples += self._turn(copies, number, turn, sizes)
        cases = [copy for copy in copies if copy.slot.role == Role.CASE]
        scouted = [copy for copy in cases if copy.planned.id in self.rhythms]
        for copy in cases:
            self._scout(copy)
        timed = {sample.case for sample in samples}
        samples += [sample for sample in warm_up if sample.case not in timed]  # its loop ended
        samples += self._phases(copies, number)
        samples = self._with_collections(copies, samples)
        for copy in scouted:  # so all have taken the same steps
            self._note_peak(copy)
        return samples

    def _with_collections(self, copies: list[Copy], samples: list[Sample]) -> list[Sample]:
        """A script's blocks get what the collections that were kept out of them cost."""
        extra = {}
        for copy in copies:
            if copy.planned.target.is_script and copy.planned.id not in self.queue.failures:
                try:
                    seconds = copy.ask(TimeCollections())
                except Failure as failure:
                    self._fail(copy, failure)
                else:
                    extra[copy.slot.key] = seconds * self._step_ratio(copy.planned.id)
        return [
            each._replace(seconds=float(f"{each.seconds + extra[each.case, each.role]:.6g}"))
            if each.phase in (SUSTAINED, "other") and extra.get((each.case, each.role))
            else each
            for each in samples
        ]

    def _note_peak(self, copy: Copy) -> None:
        """A gate gets the least of a few repeats, as an allocator's slack varies, and growth."""
        case, seconds = copy.planned.id, self.sampling.seconds
        if self.peaks[case] < self.peaks_wanted and case not in self.queue.failures:
            self.peaks[case] += 1
            row, steps = self.queue.rows[case], sum(self.blocks.get(case, ()))
            try:
                if self.peaks_wanted > 1 and case not in self.growth:
                    self.growth[case] = copy.ask(FollowGrowth(seconds))
                peak = copy.ask(ReachPeak(_FURTHER * steps, math.inf, 2 * seconds))
            except Failure as failure:
                self.room.require_for(failure, self.company)
                self.queue.warn(f"{row.workload} failed after its timed steps: {failure.reason}")
            else:
                row.peak_bytes = min(peak.nbytes, row.peak_bytes or peak.nbytes)

    def _scout(self, copy: Copy) -> None:
        """Once for each case. An edit of ours has the original's rhythm, so needs no long look."""

        def longer(times: Sequence[float]) -> Sequence[float]:
            taken = self._take(copy, math.ceil(len(times) / 2), by_phase=False)
            return [*times, *filter(None, taken.longest if taken else ())]

        times: Sequence[float] = [s for taken in self.taken[copy] for s in taken.longest if s]
        if times and copy.planned.id not in self.rhythms:
            timed_s, is_edit = sum(times), bool(copy.planned.target.edit.names)
            while not is_edit and sum(times) < beats.SCOUTED * self.sampling.seconds:
                if len(more := longer(times)) == len(times):
                    break
                times = more
            case, workers = copy.planned.id, self.begun[copy.planned.id].workers
            self.rhythms[case] = beats.scout(times, longer, timed_s, self.sampling, workers)

    def kept(self, samples: list[Sample]) -> list[Sample]:
        """Where all blocks are alike, their median is the time, which noise moves less."""
        alive = {planned.id for planned in self.queue.alive()}
        blocks = [s for s in samples if s.phase == SUSTAINED and s.case in alive]
        whole = {case: self._whole(case, self._rounds(case)) for case in alive & {*self.blocks}}
        for case, like in {s.case: s for s in blocks if s.role == Role.CASE}.items():
            if case in self.rhythms:
                steps = round(self._span(case) * self._step_ratio(case))
                samples = samples + beats.bounds(self.queue, self.rhythms[case], steps, like)
        with_epochs = [case for case in whole if self.periods[case]]
        if len({bool(self.period(case)) for case in with_epochs}) > 1:
            self.queue.warn(_SOME_EPOCHS.format(self.queue.rows[with_epochs[0]].workload))
        ends_in_some = any(period > max(self.blocks[case]) for case, period in whole.items())
        if ends_in_some or is_uneven(blocks):
            return samples
        return [s._replace(phase="total") if s.phase == SUSTAINED else s for s in samples]

    def _note(self, planned: PlannedCase, begun: Begun) -> None:
        self.queue.rows.setdefault(planned.id, first_row(planned, begun))
        self.periods.setdefault(planned.id, [begun.period] if begun.period else [])

    def _note_split_batches(self) -> None:
        """Where a larger batch takes more backward passes, the script shares it out among them."""
        passes = {case: begun.passes for case, begun in self.begun.items()}
        rows = [row for case in passes if (row := self.queue.rows[case]).note == UNCOUNTED]
        for small, large in permutations(rows, 2):
            is_larger = (small.args, small.ranks) == (
                large.args,
                large.ranks,
            ) and small.batch_size < large.batch_size
            if is_larger and passes[small.case] < passes[large.case]:
                for row in (small, large):
                    row.samples_per_call = row.batch_size * row.ranks

    def _fail(self, copy: Copy, failure: Failure) -> None:
        is_crowded = failure.status == Status.OUT_OF_MEMORY and self.company > 1
        if is_crowded and self.queue.make_room(copy.slot):
            raise Retry
        self.queue.failures[copy.planned.id] = failure

    def _workers(self, case: int) -> int:
        return self.begun[case].workers

    def _plan_blocks(self, warm_up: Sequence[Sample]) -> None:
        seconds, most_s = self.sampling.seconds, _EPOCH_SHARE * self.sampling.budget
        for case in {sample.case for sample in warm_up} - self.blocks.keys():
            step_s = fmean(sample.seconds for sample in warm_up if sample.case == case)
            plan = queued_blocks_for if self._is_queued(case) else blocks_for
            longest_s = max(most_s, self._beat(case) * step_s)
            rounds, workers = self._rounds(case), self._workers(case)
            self.blocks[case] = plan(step_s, seconds, rounds, longest_s, workers)

    def _warm_up(self, copies: list[Copy], number: int) -> list[Sample]:
        """Double the steps until they take a while, as the first ones may find their data ready."""
        size = max([1, *(begun.ahead for begun in self.begun.values())])
        here = {copy.planned.id for copy in copies}
        cases, last = [c.id for c in self.queue.alive() if c.id in here], list[Sample]()
        while samples := self._turn(copies, number, WARM_UP, dict.fromkeys(cases, size)):
            own = [sample for sample in samples if sample.case == cases[0]]
            ended = [s for s in last if all(s.case != other.case for other in samples)]
            last = samples + ended
            if not own or size * own[0].seconds >= min(BLOCK_S, self.sampling.seconds) / 4:
                break
            size *= 2
        return last

    def _take(self, copy: Copy, count: int, by_phase: bool, lead_in: int = 0) -> Taken | None:
        if copy.planned.id in self.queue.failures:
            return None
        try:
            taken = copy.ask(TakeSteps(count, by_phase, lead_in))
        except Failure as failure:
            self.room.require_for(failure, self.company)
            self._fail(copy, failure)
            return None
        periods = (p for p in self._rounds(copy.planned.id) if 0 < p <= len(taken.seconds))
        if lead_in and len(taken.seconds) < count:  # the script has ended: keep whole epochs
            whole = len(taken.seconds) - len(taken.seconds) % max(periods, default=1)
            taken = taken._replace(seconds=taken.seconds[:whole], samples=taken.samples[:whole])
        if self.is_first:
            row = self.queue.rows[copy.planned.id]
            row.first_call_s = (row.first_call_s or 0) + taken.compiling_s
        return taken if taken.seconds else None

    def _step_ratio(self, case: int) -> float:
        """How many of the case's steps count as one."""
        return 1.0

    def _turn(
        self, copies: list[Copy], number: int, turn: int, sizes: Mapping[int, int]
    ) -> list[Sample]:
        """A block of each copy that has a size, in random order."""
        samples, playing = [], [copy for copy in copies if copy.planned.id in sizes]
        for copy in random.Random().sample(playing, len(playing)):
            case, role = copy.slot.key
            ratio, by_phase = self._step_ratio(case), turn >= 0 and self._is_on_cpu(copy)
            lead_in = self._lead_in(case) if turn >= 0 else sizes[case] / 3
            lead_in = math.ceil(lead_in * ratio) if self._is_queued(case) else 0
            if taken := self._take(copy, max(1, round(sizes[case] * ratio)), by_phase, lead_in):
                mean = float(f"{fmean(taken.seconds) * ratio:.6g}")
                calls = max(1, round(len(taken.seconds) / ratio))
                samples.append(Sample(0, case, SUSTAINED, number, turn, calls, mean, role))
                if turn >= 0:
                    self.taken[copy].append(taken)
        return samples

    def _is_on_cpu(self, copy: Copy) -> bool:
        """Whether it is a script whose phases can be timed at no cost, as nothing is queued."""
        row = self.queue.rows.get(copy.planned.id)
        return bool(row and row.device == "cpu" and copy.planned.target.is_script)

    def _phases(self, copies: list[Copy], number: int) -> Iterator[Sample]:
        """A mean over the timed steps. On an accelerator it is over further ones, which wait."""
        for copy in (c for c in copies if c.slot.role == Role.CASE and self.taken[c]):
            case, blocks = copy.planned.id, self.taken[copy]
            steps = sum(len(taken.seconds) for taken in blocks)
            mean = mean_samples([count for taken in blocks for count in taken.samples])
            if mean and (row := self.queue.rows[case]).note != UNCOUNTED:
                count = round(mean * self._step_ratio(case))
                if not row.samples_per_call:  # its first steps could not tell
                    row.batch_size = count
                row.samples_per_call = count
            if copy.planned.target.is_script and not self._is_on_cpu(copy):
                blocks = list(filter(None, [self._take(copy, steps, by_phase=True)]))
                steps = sum(len(taken.seconds) for taken in blocks)
            for phase in dict.fromkeys(phase for taken in blocks for phase in taken.phases):
                spent = sum(taken.phases.get(phase, 0) for taken in blocks) * self._step_ratio(case)
                yield Sample(
                    0, case, phase, number, 0, steps, max(float(f"{spent / steps:.6g}"), 1e-9)
                )
