"""Sharing a pass's time out among its operators, so that each kind can charge its part."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from gradclock.profiler.charges import Charge, Site, Spot
from gradclock.profiler.evidence import MODEL_PHASES, VALIDATION, Clue, Evidence, Op, grouped
from gradclock.profiler.roofline import Machine
from gradclock.profiler.traces.activity import Activity, Cause
from gradclock.results.findings import FLOOR, UNEXPLAINED
from gradclock.results.records import COMMUNICATION
from gradclock.torch_ext.frames import Line

SMALL_S = 10e-6  # with a floor below this, an operator costs mostly the calling of it
NEAR = 3  # times its floor
_NEARLY_ALL = 0.99
_SMALL_AT_MOST_S = 200e-6
_TINY_OPS_A_CALL = 10  # a module and autograd make a call cost up to this many bare ones
_KIND_OF_PHASE = {"data": "loader", "transfer": "sync", "optimizer": "optimizer"}
_KIND_OF_PHASE[COMMUNICATION] = "communication"


def _line_of(spot: Spot) -> tuple[object, ...]:
    return spot.site[:2], spot.site.occasion, spot.phase


class Ledger:
    """Times come from the timeline. An operator's own time, seen under a mode, only divides them.

    `kernel[i]` is the time inside operator i, and `seconds[i]` adds the calling of it.
    `outside` is the time of no operator. Charging takes a time out of `open` or `outside`.
    """

    def __init__(
        self, seen: Evidence, machine: Machine, total: float = 0, only: Container[object] = ()
    ) -> None:
        """It may be `only` for some occasions, whose time is a part of a `total`."""
        self.seen, self.machine, self.ops = seen, machine, seen.trace.ops
        self.total = total or sum(seen.wall.values()) or 1
        self.outside = defaultdict[Spot, float](float, seen.wall)
        self.kept = defaultdict[str, dict[Site, float]](lambda: defaultdict(float))  # by kind
        self.launching: dict[Spot, float] = {}  # the device's idle time between launches
        if seen.activity:
            self._enter_idle_time(seen.activity)
        ops = enumerate(() if seen.compiled else self.ops)
        own = [i for i, op in ops if op.in_model and (not only or op.site.occasion in only)]
        self.training = self._training_between_steps()
        self.open = set(own)
        self.floor = {i: machine.floor(self.ops[i]) for i in own}
        self.uncharged: list[Charge] = []  # measured, but no clue
        self.kernel: dict[int, float] = {}
        self.seconds: dict[int, float] = {}
        for indices in grouped(own, lambda i: self.ops[i].spot):
            self._divide(self.ops[indices[0]].spot, indices)
        if seen.has_kernels and not seen.compiled:
            self._keep_unrecorded_kernels({self.ops[i].spot for i in own})
        self._spread(own)

    @property
    def near_floor(self) -> float:
        """Needless work can run at full speed, so only what is shown to be needed counts."""
        near = (i for i in self.open if 0 < self.seconds[i] <= NEAR * self.floor[i])
        return self.time_of(filter(self._is_needed, near)) / self.total

    def _is_needed(self, index: int) -> bool:
        repeat = self.ops[index].repeats
        return self.seen.trace.has_sequel and not (
            repeat and self.seen.come_again(repeat.samples) is not False
        )

    def _training_between_steps(self) -> set[tuple[Line | None, bool]]:
        """The occasions, in eval mode or not, whose models' results reach a loss."""
        found = {(s.site.occasion, False) for s in self.seen.wall if s.phase == "backward"}
        layers = (op for op in self.ops if op.flops and not op.backward)
        for ops in grouped(layers, lambda op: (op.site.occasion, op.spot.phase == VALIDATION)):
            if 2 * sum(op.trains for op in ops) > len(ops):
                found.add((ops[0].site.occasion, ops[0].spot.phase == VALIDATION))
        return found

    def validates(self, spot: Spot) -> bool:
        """Whether it belongs to passes that train nothing."""
        line, is_in_eval = spot.site.occasion, spot.phase == VALIDATION
        occasion = self.seen.occasions.get(line) if line else None
        runs_model = is_in_eval or bool(occasion and occasion.runs_model)
        return runs_model and (line, is_in_eval) not in self.training

    def spare(self, kind: str, indices: Iterable[int]) -> list[Charge]:
        """Charge all of these operators' time, and their part of the little that is around them."""
        chosen, around = set(indices), defaultdict[Site, float](float)
        spots = {_line_of(own[0]): own for own in grouped(self.outside, _line_of)}
        for own in grouped(self.open, lambda i: _line_of(self.ops[i].spot)):
            computing = [i for i in own if not self.ops[i].is_view]
            part = self.time_of(chosen.intersection(computing)) / (self.time_of(computing) or 1)
            chosen.update(own if part > _NEARLY_ALL else ())
            there = spots.get(_line_of(self.ops[own[0]].spot), [])
            if part and sum(self.outside[spot] for spot in there) < self.time_of(own):
                for spot in there:
                    around[spot.site] += part * self.outside[spot]
                    self.outside[spot] *= 1 - part
        return self.charge(kind, dict.fromkeys(chosen, 0)) + self._charges(kind, around)

    def _enter_idle_time(self, activity: Activity) -> None:
        idle = activity.idle_by_cause()
        self.launching = activity.by_spot(idle[Cause.LAUNCHES])
        for spot, seconds in activity.by_spot(idle[Cause.WAIT]).items():
            seconds = min(seconds, self.outside[spot])
            self.outside[spot] -= seconds
            self.kept["sync"][spot.site] += seconds

    def _parts(self, spot: Spot, indices: list[int], inside: float) -> tuple[float, float, float]:
        """A spot's time inside its operators, in the calling of them, and elsewhere."""
        spent = self.outside[spot]
        if self.seen.has_kernels:
            inside, calling = self.seen.cost.get(spot, 0), self.launching.get(spot, 0)
            return inside, calling, max(0, spent - inside - calling)
        calling = min(_TINY_OPS_A_CALL * self.machine.tiny_s * len(indices), max(0, spent - inside))
        rest = spent - inside - calling
        # Two passes differ by noise, and by the memory that only one had to get or give back.
        leeway = inside + calling + sum(self.machine.faults_s(self.ops[i]) for i in indices)
        if rest < leeway or spot not in self.seen.trace.functions:
            return inside + rest, calling, 0
        return inside, calling, rest

    def _divide(self, spot: Spot, indices: list[int]) -> None:
        tiny_s = self.machine.tiny_s
        raw = {i: max(self.ops[i].seconds - tiny_s, tiny_s / 10) for i in indices}
        inside, calling, rest = self._parts(spot, indices, sum(raw.values()))
        scale = inside / sum(raw.values())
        for i in indices:
            self.kernel[i] = raw[i] * scale
            self.seconds[i] = self.kernel[i] + calling / len(indices)
        self.outside[spot] = rest

    def _keep_unrecorded_kernels(self, recorded: set[Spot]) -> None:
        """Where the recorded step ran no operator, the traced one's kernels are no host's work."""
        for spot, seconds in self.seen.cost.items():
            if spot.phase in MODEL_PHASES and spot not in recorded and not self.validates(spot):
                self.outside[spot] = max(0, self.outside[spot] - seconds)
                self.kept[UNEXPLAINED][spot.site] += seconds

    def _spread(self, own: list[int]) -> None:
        """Autograd's time at a node that ran no operator goes to the operators of its site."""
        nodes = defaultdict[Site, list[Spot]](list)
        for spot in self.outside:
            if spot.node and spot not in self.seen.trace.functions:
                nodes[spot.site].append(spot)
        for indices in grouped(own, lambda i: self.ops[i].site):
            extra = sum(self.outside.pop(spot) for spot in nodes[self.ops[indices[0]].site])
            scale = 1 + extra / (self.time_of(indices) or 1)
            self.seconds.update({i: self.seconds[i] * scale for i in indices})

    def is_small(self, index: int) -> bool:
        return self.floor[index] < SMALL_S and self.kernel[index] < _SMALL_AT_MOST_S

    def time_of(self, indices: Iterable[int]) -> float:
        return sum(self.seconds[i] for i in indices)

    def costliest(self, indices: Iterable[int]) -> Op:
        """The costliest operator on the costliest line."""
        line = max(grouped(indices, lambda i: self.ops[i].site[:2]), key=self.time_of)
        return self.ops[max(line, key=self.seconds.__getitem__)]

    def _charges(self, kind: str, seconds: Mapping[Site, float]) -> list[Charge]:
        return [Charge(site, kind, spent / self.total) for site, spent in seconds.items()]

    def charge(self, kind: str, needed: Mapping[int, float]) -> list[Charge]:
        """Charge what these operators take above the seconds that they would still need."""
        lost = defaultdict[Site, float](float)
        for i, seconds in needed.items():
            self.open.remove(i)
            lost[self.ops[i].site] += self.seconds[i] - (kept := min(seconds, self.seconds[i]))
            self._keep(i, kept)
        return self._charges(kind, lost)

    def _keep(self, index: int, seconds: float) -> None:
        site, floor = self.ops[index].site, min(seconds, self.floor[index])
        self.kept[FLOOR][site] += floor
        self.kept["overhead" if self.is_small(index) else UNEXPLAINED][site] += seconds - floor

    def charge_outside(self, kind: str, spots: Iterable[Spot], needed: float = 0) -> list[Charge]:
        times = {spot: self.outside.pop(spot) for spot in list(spots)}
        kept = min(1, needed / (sum(times.values()) or 1))
        lost = defaultdict[Site, float](float)
        for spot, seconds in times.items():
            lost[spot.site] += seconds * (1 - kept)
            self.kept[FLOOR][spot.site] += seconds * kept
        return self._charges(kind, lost)

    def rest(self) -> list[Charge]:
        """All that no clue has charged."""
        for i in self.open:
            self._keep(i, self.seconds[i])
        for spot, seconds in self.outside.items():
            kind = UNEXPLAINED if self.seen.compiled else "overhead"
            self.kept[_KIND_OF_PHASE.get(spot.phase, kind)][spot.site] += seconds
        kept = (self._charges(kind, seconds) for kind, seconds in self.kept.items())
        return [*self.uncharged, *chain.from_iterable(kept)]


def ledgers(seen: Evidence, machine: Machine) -> list[Ledger]:
    """One for the usual step, and one for each rare step that was recorded.

    Their times are those of such a step, on a core of its own.
    """
    left = {spot: seconds / seen.crowding for spot, seconds in seen.wall.items()}
    total, taken, books = sum(left.values()), seen.trace.occasions, []
    for trace in seen.rare:
        lines, taken = trace.occasions - taken, taken | trace.occasions
        if own := {spot: left.pop(spot) for spot in list(left) if spot.site.occasion in lines}:
            costliest = max(own, key=own.__getitem__).site.occasion or ("", 0)
            rate = seen.occasions[costliest].rate
            own = {spot: seconds / rate for spot, seconds in own.items()}
            part = replace(seen, wall=own, cost=own, trace=trace, loader=None, optimizer=None)
            books.append(Ledger(part, machine, total / rate, lines))
    return [Ledger(replace(seen, wall=left), machine, total), *books]


def clue(site: Site, charges: list[Charge], evidence: str, fix: str, **more: Any) -> Clue:
    """Its cause is the charges' kind, unless `cause=` names a sharper one."""
    share, cause = sum(c.share for c in charges), more.pop("cause", charges[0].kind)
    return Clue(cause, site, share, evidence, fix, charges=charges, **more)
