"""Handing out a comparison's turns. No user code runs here, so any failure has a known case."""

import random
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gradclock.measure import host, periodic
from gradclock.measure.processes import Failure, Worker, Zygote
from gradclock.results.journal import Measured
from gradclock.results.records import SUSTAINED, UNSCREENED, Row, Sample
from gradclock.specs import Comparison, Entry, Sampling

BLOCK_S = 0.002  # short, so that most blocks escape any one disturbance
WARM_BELOW_S = 0.02  # a shorter call feels the caches that its neighbour left cold
RETAKE_BELOW_S = 0.008
SLOW_S = 0.2
MOST_ROUNDS = 200
DETAILED_ROUNDS = 2  # this many of a worker's rounds also time phases and conversions


@dataclass
class _Seat:
    """A case, or its control, in a worker."""

    entry: Entry
    role: str
    worker: Worker
    seconds: float = 0.0
    calls: int = 1
    warms: bool = False  # whether each turn starts with an untimed call
    tries: int = 1  # a long block would be preempted every time
    rounds: int = 0

    @property
    def key(self) -> tuple[int, str]:
        return self.entry.id, self.role


class _Again(Exception):
    """The worker is spoilt. Its samples are dropped, and a fresh one takes its place."""


class _Died(_Again):
    """The worker died in this case's turn."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


class _Dropped(Exception):
    """A case failed before it could affect any other."""


class Coordinator:
    def __init__(
        self,
        parent: Zygote,
        comparison: Comparison,
        sampling: Sampling,
        advance: Callable[[], None],
    ) -> None:
        self.parent, self.comparison, self.sampling = parent, comparison, sampling
        self.advance = advance
        self.rows = {
            e.id: Row(
                **asdict(e.case), case=e.id, group=e.group, role=e.role, comparison=comparison.id
            )
            for e in comparison.entries
        }
        for entry in comparison.entries:
            if entry.skip:
                self.rows[entry.id].status, self.rows[entry.id].reason = "skipped", entry.skip
        self.facts: dict[int, dict[str, Any]] = {}
        self.warnings: dict[str, None] = {}
        self.caveats: list[str] = []
        self.fastest: dict[int, float] = {}  # each case's quickest calibration so far
        self.uncontrolled: set[int] = set()
        self.uneven: dict[int, int] = {}  # cases uneven in each worker so far: their series' blocks
        self.seated: list[_Seat] = []
        self.repeated: set[int] = set()  # baselines that an earlier part has timed
        self.part: list[Entry] = []
        self.later: list[Entry] = []
        self.random = random.Random()

    def run(self) -> Measured:
        samples: list[Sample] = []
        self.later = list(self.comparison.entries)
        number = 1000 * self.comparison.id  # unique in the job, as a ratio pairs on it
        with tempfile.TemporaryDirectory(prefix="gradclock-") as scratch:
            self.scratch = Path(scratch)
            while self._alive(self.later):
                groups = {entry.group for entry in self.later}
                timed = [e for e in self._baselines(self.comparison.entries) if e not in self.later]
                self.part, self.later = [e for e in timed if e.group in groups] + self.later, []
                self.repeated = {entry.id for entry in timed}
                samples += self._one_part(number)
                number += self.sampling.workers
        for row in self.rows.values():
            if row.ok:
                vars(row).update(self.facts[row.case])
        samples = [sample for sample in samples if self.rows[sample.case].ok]
        return Measured(list(self.rows.values()), samples, list(self.warnings), self.caveats)

    def _one_part(self, number: int) -> list[Sample]:
        workers: list[list[Sample]] = []
        baselines = self._baselines(self.part)
        while len(workers) < self.sampling.workers and self._alive(self.part):
            try:
                workers.append(self._one_worker(number + len(workers), len(workers)))
                self.advance()
            except _Died as death:
                self._find_the_culprit(death.entry)
            except _Again:
                pass
            if (now := self._baselines(self.part)) != baselines:
                baselines = now
                controlled = {s.case for s in workers[0] if s.role == "control"} if workers else ()
                if any(e.id not in {*controlled, *self.uncontrolled} for e in now):
                    workers = []  # a new baseline needs a control in every worker
        uneven = [entry for entry in self._alive(self.part) if entry.id in self.uneven]
        for case in (entry.case for entry in uneven):
            self.warnings[
                f"{case.workload}: {case.method} pays a cost only every few calls, so the times "
                "beside it are means over calls in a row, as a training run would pay them."
            ] = None
        groups = {entry.group for entry in uneven}
        return [
            sample
            for samples in workers
            for sample in samples
            if sample.phase != SUSTAINED or self.rows[sample.case].group in groups
        ]

    def _alive(self, entries: Any) -> list[Entry]:
        return [entry for entry in entries if self.rows[entry.id].ok]

    def _baselines(self, entries: Any) -> list[Entry]:
        first: dict[int, Entry] = {}
        for entry in self._alive(entries):
            first.setdefault(entry.group, entry)
        return list(first.values())

    def _ask(self, seat: _Seat, name: str, *args: Any, extra_s: float = 0) -> Any:
        entry, sides = seat.entry, self.comparison.sides
        if sides:
            seat.worker.pause(False)
        try:
            return seat.worker.call(name, seat.key, *args, entry=entry, extra_s=extra_s)
        except Failure as failure:
            if failure.status == "out_of_memory" and self.seated and self._make_room(seat):
                raise _Again from None
            self.rows[entry.id].status, self.rows[entry.id].reason = failure.status, failure.reason
            if failure.status == "crashed" and failure.fatal and not sides:
                raise _Died(entry) from None
            clean = failure.status in ("unsupported", "skipped") and entry.case.device == "cpu"
            raise (
                _Dropped if clean and name == "prepare" and seat.role == "case" else _Again
            ) from None
        finally:
            if sides:
                seat.worker.pause(True)

    def _find_the_culprit(self, suspect: Entry) -> None:
        """Try each case alone, as a thread of one can kill the worker in another's turn."""
        part, row, uneven = self.part, self.rows[suspect.id], dict(self.uneven)
        if not (others := self._alive(part)):
            return
        charge, row.status, row.reason = (row.status, row.reason), "ok", ""
        for entry in (suspect, *others):
            self.part = [entry]
            with suppress(_Again):
                self._one_worker(0, 0)
            if not self.rows[entry.id].ok:
                break
        else:
            row.status, row.reason = charge
        self.part, self.uneven = part, uneven

    def _make_room(self, seat: _Seat) -> bool:
        """Put cases off to a later part, if it is their company that takes the memory."""
        baselines = self._baselines(self.part)
        others = [e for e in self._alive(self.part) if e not in baselines]
        if self.comparison.sides or (len(others) < 2 and len(baselines) < 2):
            if seat.role == "control":
                self.uncontrolled.add(seat.entry.id)
                self.warnings[f"{seat.entry.case.workload}: no memory was left for a control."] = (
                    None
                )
            return seat.role == "control"
        if len(baselines) > 1:
            groups = {entry.group for entry in baselines[len(baselines) // 2 :]}
            moved = [e for e in self.part if e.group in groups and e.id not in self.repeated]
            self.part = [e for e in self.part if e.group not in groups]
        else:
            moved = others[len(others) // 2 :]
            self.part = [entry for entry in self.part if entry not in moved]
        self.later = sorted(moved + self.later, key=lambda entry: entry.id)
        return True

    def _prepare(self, seat: _Seat, leader: _Seat | None) -> None:
        entry = seat.entry
        first = seat.role == "case" and entry.id not in self.facts
        follows = self.comparison.sides and entry is not self.part[0] and leader is not None
        facts = self._ask(seat, "prepare", entry, self.sampling, self.scratch, first, follows)
        if first and follows and leader is not None:
            matched = self._ask(seat, "on_trial", "match", False)
            if matched is None:
                self._ask(leader, "on_trial", "export", True)
                matched = self._ask(seat, "on_trial", "match", True)
            self.caveats = [s for k in ("differences", "gaps", "notes") for s in matched.pop(k)]
            facts |= matched
        elif first and self.comparison.sides:
            self._ask(seat, "on_trial", "export", False)
        if first:
            self.facts[entry.id] = facts

    def _seat_all(self, stack: ExitStack) -> list[_Seat]:
        shared = None if self.comparison.sides else stack.enter_context(self._worker())
        seats = self.seated = []

        def seat(entry: Entry, role: str) -> None:
            new = _Seat(entry, role, shared or stack.enter_context(self._worker()))
            leader = next((s for s in seats if s.key == (self.part[0].id, "case")), None)
            try:
                self._prepare(new, leader)
            except _Dropped:
                return
            seats.append(new)

        def controls() -> list[tuple[Entry, str]]:
            wanted = self._baselines(self.part)
            return [(entry, "control") for entry in wanted if entry.id not in self.uncontrolled]

        order = [(entry, "case") for entry in self._alive(self.part)]
        if shared and all(entry.id in self.facts for entry, _ in order):
            order += controls()
            self.random.shuffle(order)  # where a model lands in memory changes its speed a little
            for pair in order:
                seat(*pair)
        else:
            for pair in order:
                seat(*pair)
            for pair in controls():
                seat(*pair)
        return seats

    def _worker(self) -> Worker:
        return Worker(self.parent, self.sampling)

    def _calibrate(self, seats: list[_Seat]) -> None:
        share = self.sampling.seconds / self.sampling.workers
        for seat in seats:
            known = self.fastest.get(seat.entry.id)
            if known is None or known <= SLOW_S:  # a slow call is warmed up enough by its first
                seconds = self._ask(seat, "on_trial", "calibrate", 2 * BLOCK_S)
                self.fastest[seat.entry.id] = min(seconds, known or seconds)
        for seat in seats:
            seat.seconds = self.fastest[seat.entry.id]
        for seat in seats:
            # Cases of like speed make equally many calls, lest the block's length decide.
            like = min(s.seconds for s in seats if s.seconds > seat.seconds / 1.5)
            seat.calls = max(1, round(max(BLOCK_S, share / MOST_ROUNDS) / like))
            seat.warms = like < WARM_BELOW_S
            seat.tries = 4 if like < RETAKE_BELOW_S else 1
            seat.rounds = min(MOST_ROUNDS, max(3, round(share / (seat.calls * like))))

    def _one_worker(self, number: int, index: int) -> list[Sample]:
        with ExitStack() as stack:
            seats = self._seat_all(stack)
            if not seats:
                return []
            workers = {seat.worker.pid: seat for seat in seats}
            for seat in workers.values():
                self._ask(seat, "settle")
            self._calibrate(seats)
            before = {pid: host.core_times(pid) for pid in workers}
            samples = self._take_turns(seats, number)
            self._watch_cores(seats, before)
            samples += self._sustain(seats, number, index == 0)
            for seat in (seat for seat in seats if seat.role == "case"):
                if self._ask(seat, "on_trial", "recompilations"):
                    self.warnings[
                        f"{seat.entry.case.workload}: {seat.entry.case.method} recompiled while it "
                        "was timed, so its time includes compiling. Try `gradclock explain`."
                    ] = None
                if index in (0, self.sampling.workers - 1):
                    self._ask(seat, "on_trial", "recheck")
        return samples

    def _take_turns(self, seats: list[_Seat], number: int) -> list[Sample]:
        samples = []
        # Slow cases sit most rounds out. The few that all cases share are spread over the whole.
        ranks = list(range(max(seat.rounds for seat in seats)))
        self.random.shuffle(ranks)
        for turn, rank in enumerate(ranks):
            playing = [seat for seat in seats if rank < seat.rounds]
            self.random.shuffle(playing)
            for seat in playing:
                detail = rank < DETAILED_ROUNDS and seat.role == "case"
                request = seat.calls, seat.warms, seat.tries, detail
                extra_s = 2 * (seat.calls + 1) * seat.seconds
                times = self._ask(seat, "on_trial", "turn", *request, extra_s=extra_s)
                samples += [
                    Sample(0, seat.entry.id, phase, number, turn, seat.calls, _kept(s), seat.role)
                    for phase, s in times.items()
                ]
        return samples

    def _series(self, seat: _Seat, blocks: int) -> list[float]:
        extra_s = 2 * blocks * seat.calls * seat.seconds
        return self._ask(seat, "on_trial", "series", seat.calls, blocks, extra_s=extra_s)

    def _series_length(self, seat: _Seat) -> int:
        fit = self.sampling.seconds / (seat.calls * seat.seconds)
        return max(int(fit / 3), min(periodic.LEAST_BLOCKS, int(10 * fit)), 1)

    def _screen(self, seat: _Seat) -> list[float]:
        """The first worker's series, made longer if it shows too few peaks to average over."""
        blocks, facts = self._series_length(seat), self.facts[seat.entry.id]
        if blocks < periodic.LEAST_BLOCKS and UNSCREENED not in facts.get("note", ""):
            facts["note"] = f"{facts.get('note', '')} {UNSCREENED}".strip()
        times = self._series(seat, blocks) if blocks > 3 else [1.0]
        if periodic.is_uneven(times) and len(periodic.peaks(times)) < 3:
            times = self._series(seat, 3 * blocks)
        return times

    def _sustain(self, seats: list[_Seat], number: int, first: bool) -> list[Sample]:
        """Time a group's calls in a row, for as long as one of its cases proves uneven."""
        series = {}
        for seat in (
            seat for seat in seats if seat.role == "case" and _runs_users_code(seat.entry)
        ):
            blocks = self.uneven.pop(seat.entry.id, 0)
            if first or blocks:
                times = self._screen(seat) if first else self._series(seat, blocks)
                if periodic.is_uneven(times):
                    self.uneven[seat.entry.id] = len(times)
                    series[seat.key] = periodic.whole_periods(times)
        groups = {seat.entry.group for seat in seats if seat.key in series}
        samples = []
        for seat in (seat for seat in seats if seat.entry.group in groups):
            if seat.key not in series:
                blocks = self.uneven.get(seat.entry.id, 0)  # a control does as its baseline did
                taken = self._series(seat, blocks or self._series_length(seat))
                series[seat.key] = periodic.whole_periods(taken) if blocks else taken
            samples += [
                Sample(0, seat.entry.id, SUSTAINED, number, turn, seat.calls, _kept(s), seat.role)
                for turn, s in enumerate(series[seat.key])
            ]
        return samples

    def _watch_cores(self, seats: list[_Seat], before: dict[int, tuple[int, int]]) -> None:
        threads = max(seat.entry.case.threads for seat in seats)
        for pid, (ran, queued) in before.items():
            ran_now, queued_now = host.core_times(pid)
            crowded = queued_now - queued > max(0.2 * (ran_now - ran), 2e7)
            if threads > 1 and (crowded or threads > host.usable_cores()):
                self.warnings[
                    f"{threads} threads had to fight for cores, which can make small operations "
                    "many times slower. Stop other work, or use threads=1."
                ] = None


def _runs_users_code(entry: Entry) -> bool:
    return not all(
        name.startswith("gradclock.") for name in (entry.source.location, entry.method.target)
    )


def _kept(seconds: float) -> float:
    """Six digits, and never zero, since ratios take logarithms."""
    return max(float(f"{seconds:.6g}"), 1e-9)
