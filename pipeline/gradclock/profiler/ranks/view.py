"""What one rank tells the others of its steps."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradclock.profiler.charges import Spot
from gradclock.profiler.evidence import Evidence
from gradclock.profiler.ranks.balance import Meeting, Part, RankView
from gradclock.profiler.traces.activity import Activity
from gradclock.profiler.tracing_cost import Tallies
from gradclock.results.records import COMMUNICATION
from gradclock.runner.loops.steps import Backward, Listener, Steps
from gradclock.runner.ranks.exchanges import GRADIENTS, Exchange
from gradclock.torch_ext.frames import calling_line
from gradclock.torch_ext.weights import leaves_of

_LEAST_STEPS, _MOST_STEPS = 3, 100
_MOST_PARTS = 200
_FLOPS_A_BYTE = 10  # that take about as long


class Meetings(Listener):
    """The time for which plain steps were blocked. All ranks must take them side by side."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.own_s: dict[int, float] = {}
        self.found: dict[int, list[Meeting]] = {}
        self.lacks_gradients = False
        self.latest: list[Meeting] = []  # in the step that is running
        self.is_launched = False  # whether the last of those may be waited for next

    def enter(self, phase: str, subject: Any) -> None:
        if isinstance(subject, Exchange):
            self.meeting = Meeting(subject.name, calling_line() or ("", 0), 0)
            if (
                self.is_launched
                and not subject.is_launch
                and self.latest[-1][:2] == self.meeting[:2]
            ):
                self.meeting = self.latest.pop()
            self.is_launched = subject.is_launch
            self.began = self.steps.now()
        elif isinstance(subject, Backward) and (model := self.steps.exchanges.due):
            self._note_unused(model, subject)

    def _note_unused(self, model: DistributedDataParallel, backward: Backward) -> None:
        if model.find_unused_parameters and not self.lacks_gradients:
            trained = {weight for weight in model.parameters() if weight.requires_grad}
            self.lacks_gradients = not trained <= set(leaves_of(backward.roots))

    def leave(self, phase: str, result: Any) -> None:
        if phase == COMMUNICATION:
            seconds = self.meeting.seconds + self.steps.now() - self.began
            self.latest.append(self.meeting._replace(seconds=seconds))

    def step(self) -> None:
        steps, self.latest, self.is_launched = self.steps, [], False
        step = steps.advance(self)
        self.own_s[len(steps.history)] = step.seconds - step.blocked
        self.found[len(steps.history)] = self.latest

    def take(self, seconds: float) -> None:
        """Steps in a row, for about so long. The first only brings the ranks together."""
        self.steps.advance()
        end = time.monotonic() + seconds
        for number in range(_MOST_STEPS):
            if number < _LEAST_STEPS or time.monotonic() < end:
                self.step()

    def enter_activity(self, activity: Activity) -> None:
        """On an accelerator, its kernels tell."""
        self.own_s, self.found = by_step(activity)


def by_step(activity: Activity) -> tuple[dict[int, float], dict[int, list[Meeting]]]:
    """A rank's own time in each step, and the rest as one meeting at the line with most of it."""
    blocked = activity.blocked
    spots = activity.by_spot(blocked)
    line = max(spots, key=spots.__getitem__).site[:2] if spots else ("", 0)
    own_s = activity.by_step(activity.queued + activity.idle - blocked).tolist()
    meetings = ([Meeting(GRADIENTS, line, s)] for s in activity.by_step(blocked).tolist())
    return dict(enumerate(own_s)), dict(enumerate(meetings))


def _part(spot: Spot) -> Part:
    """All that a line of only some steps leads to is that line's."""
    site = spot.site
    return Part(site.occasion or site[:2], "" if site.file else spot.phase, bool(site.occasion))


def by_part(amounts: Mapping[Spot, float]) -> dict[Part, float]:
    """Beyond the largest few, they count as one, so that a view stays small."""
    sums = defaultdict[Part, float](float)
    for spot, amount in amounts.items():
        sums[_part(spot)] += amount
    order = sorted(sums, key=lambda part: -sums[part])
    rest = sum(sums[part] for part in order[_MOST_PARTS:])
    return {part: sums[part] for part in order[:_MOST_PARTS]} | (
        {Part(("", 0)): rest} if rest else {}
    )


def view_of(seen: Evidence, meetings: Meetings, traced: Mapping[int, Tallies]) -> RankView:
    """`traced` are the steps in a row whose lines were timed, by their numbers."""
    steps, work = meetings.steps, defaultdict[Spot, float](float)
    for op in seen.trace.ops:
        work[op.spot] += op.flops + _FLOPS_A_BYTE * op.nbytes
    traced_s, rare_s = {}, defaultdict[Part, dict[int, float]](dict)
    for number, tallies in traced.items():
        parts = by_part({spot: tally.seconds for spot, tally in tallies.items()})
        traced_s[number] = sum(parts.values())
        for part in (part for part in parts if part.is_rare):
            rare_s[part][number] = parts[part]
    return RankView(
        rank=steps.world.rank,
        parts=by_part(seen.wall),
        work=by_part(work),
        own_s=meetings.own_s,
        meetings=meetings.found,
        on_device=seen.on_gpu,
        peak_bytes=steps.device.peak_bytes(),
        lacks_gradients=meetings.lacks_gradients,
        traced_s=traced_s,
        rare_s=dict(rare_s),
    )
