"""The causes that lie between ranks: a slow one, and exchanges that training does not need."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradclock.profiler import words
from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Clue, Evidence
from gradclock.profiler.ranks.balance import Balance, Lag, Line
from gradclock.profiler.ranks.uses import is_only_logged
from gradclock.runner.ranks.exchanges import BUFFERS, GRADIENTS, SEARCH

LEAST_SHARE, _LEAST_IF_NEEDLESS, _LEAST_UNEVEN = 0.1, 0.02, 0.25
_MOST_BLAMED = 3  # ranks
_FIX_OF_A_SLOW_RANK = (
    "Share that work out evenly among the ranks. If only one can do it, do it less often, or in "
    "the background."
)
_FIX_OF_A_SLOW_DEVICE = "Look for other work on its device or cores, and for throttling."
_FIX_OF_ACCUMULATION = (
    "Run all passes but the last within `with model.no_sync():`. Accelerate does that within "
    "`accelerator.accumulate(model)`, and FSDP2 after `set_requires_gradient_sync(False)`."
)
_FIX_OF_LOGGING = (
    "If it is only for logging, add the values up on each rank, and exchange them when you print. "
    "Under Lightning, give sync_dist=True only with on_step=False."
)
_FIX_OF_AN_EXCHANGE = (
    "Give each rank more work for each exchange, as with a larger batch. Join small exchanges into "
    "one. Under DDP, gradient_as_bucket_view=True spares a copy."
)


def slow_ranks(balance: Balance, step_s: float, sites: Sequence[Site] = ()) -> Iterator[Clue]:
    """`sites` are those of the rank that is explained."""
    for lag in balance.lags[:_MOST_BLAMED]:
        lines = {part.line for part in lag.parts} if lag.rank == balance.explained else set()
        yield Clue(
            "slow_rank",
            Site(*lag.parts[0].line, ""),
            lag.seconds / step_s,
            _evidence(lag),
            _FIX_OF_A_SLOW_DEVICE if lag.is_everywhere else _FIX_OF_A_SLOW_RANK,
            sites=[site for site in sites if (site.occasion or site[:2]) in lines],
            is_overlap=lag.rank != balance.explained,
            rank=lag.rank,
        )


def join_slow_ranks(found: Sequence[Clue]) -> None:
    """One takes the time of the other findings at its lines, so it says what the largest did."""
    for slow in (clue for clue in found if clue.cause == "slow_rank"):
        there = (c for c in found if c is not slow and c.charges and c.site in slow.sites)
        if own := max(there, key=lambda clue: clue.share, default=None):
            slow.evidence, slow.fix = f"{slow.evidence} {own.evidence}", f"{slow.fix} {own.fix}"


def _evidence(lag: Lag) -> str:
    part, typical = lag.parts[0], words.duration(lag.typical_s) if lag.typical_s else "none"
    said = (
        f"The other ranks wait {words.duration(lag.seconds)} a step for rank {lag.rank}. It spends "
        f"{words.duration(lag.own_s)} {f'in {part.phase}' if part.phase else 'here'}, and a "
        f"typical rank {typical}."
    )
    if lag.more_work:
        return (
            f"{said} It has {lag.more_work:.1f} times as much to compute, as with larger batches."
        )
    return said + " Most of its other work is slower too." * lag.is_everywhere


def uneven(balance: Balance, step_s: float) -> Iterator[Clue]:
    """Where even the rank that is explained waits much."""
    waits = {place: each.waiting_s for place, each in balance.blocked.items()}
    if sum(waits.values()) > _LEAST_UNEVEN * step_s:
        yield Clue(
            "uneven_steps",
            Site(*max(waits, key=waits.__getitem__)[1], ""),
            sum(waits.values()) / step_s,
            f"Rank {balance.explained} waits {words.duration(sum(waits.values()))} a step for the "
            "others, and no line that makes one of them slow was found for that.",
            "If the batches differ in cost, give the ranks ones of like length in each step. "
            "Otherwise look for other work on the machine.",
            is_overlap=True,
        )


def exchange(line: Line, seconds: float, step_s: float, elsewhere_s: float = 0) -> Iterator[Clue]:
    if seconds > LEAST_SHARE * step_s:
        evidence = (
            f"For {words.duration(seconds)} a step nothing runs but an exchange with other ranks. "
            "That is without any wait for a slower one."
        )
        if elsewhere_s > LEAST_SHARE * seconds:
            evidence += f" Of that time, {words.duration(elsewhere_s)} is at other lines."
        site, share = Site(*line, ""), seconds / step_s
        yield Clue("communication", site, share, evidence, _FIX_OF_AN_EXCHANGE, is_overlap=True)


class _Needless:
    """Each method takes the seconds that it explains out of `left`."""

    def __init__(self, seen: Evidence, balance: Balance) -> None:
        self.seen, self.balance, self.step_s = seen, balance, sum(seen.wall.values())
        self.left = {place: each.exchange_s for place, each in balance.blocked.items()}

    def _clue(self, cause: str, line: Line, seconds: float, evidence: str, fix: str) -> Clue:
        return Clue(cause, Site(*line, ""), seconds / self.step_s, evidence, fix, is_overlap=True)

    def accumulation(self) -> Iterator[Clue]:
        count = self.seen.averaged_passes
        places = [p for p in self.left if p[0] == GRADIENTS or p[0].startswith("reduce_scatter")]
        if count > 1 and places:
            line, seconds = max(places, key=self.left.__getitem__)[1], 0.0
            if self.seen.on_gpu and self.seen.trace.backwards:  # a kernel has its layer's line
                line = self.seen.trace.backwards[-1][:2]
            for place in places:
                seconds += self.left[place] * (1 - 1 / count)
                self.left[place] /= count
            evidence = (
                f"The gradients are exchanged in each of an update's {count} backward passes, and "
                f"only the last needs that. The others' exchanges take {words.duration(seconds)}."
            )
            yield self._clue("synced_accumulation", line, seconds, evidence, _FIX_OF_ACCUMULATION)

    def search(self) -> Iterator[Clue]:
        if self.seen.searching_ddp and not self.balance.lacks_gradients:
            seconds = sum(self.left.pop(place) for place in list(self.left) if place[0] == SEARCH)
            yield self._clue(
                "find_unused_parameters",
                self.seen.searching_ddp,
                seconds,
                "With find_unused_parameters=True, DDP searches the graph after each forward pass, "
                f"for {words.duration(seconds)} a step, and makes one more exchange. Each weight "
                "got a gradient on each rank, in all the steps that were looked at.",
                "Turn it off, unless later steps skip a part of the model. The Trainer calls it "
                "ddp_find_unused_parameters.",
            )

    def logging(self) -> Iterator[Clue]:
        by_line = defaultdict[Line, list[str]](list)
        for name, line in self.left:
            is_idle = (
                name not in (BUFFERS, SEARCH, GRADIENTS) and line in self.seen.idle_collectives
            )
            if is_idle and is_only_logged(line):
                by_line[line].append(name)
        for line, names in by_line.items():
            seconds = sum(self.left.pop((name, line)) for name in names)
            count = sum(self.balance.blocked[name, line].count for name in names)
            often = (
                f"{words.times(round(count))} a step"
                if count >= 1
                else f"in {words.how_often(count)}"
            )
            evidence = (
                f"`{names[0]}` joins the ranks {often}, for {words.duration(seconds)} a step. "
            )
            if names == ["barrier"]:
                evidence += "The exchange of gradients already keeps the ranks in step."
                fix = "Remove it, unless a rank reads a file that another has just written."
            else:
                evidence += "Its result reaches no loss or weight, and is only kept or logged."
                fix = _FIX_OF_LOGGING
            if seconds > _LEAST_IF_NEEDLESS * self.step_s:
                yield self._clue("logging_collective", line, seconds, evidence, fix)


def between_ranks(seen: Evidence) -> Iterator[Clue]:
    if not (balance := seen.balance):
        return
    needless, sites = _Needless(seen, balance), [spot.site for spot in seen.wall]
    found = [*needless.accumulation(), *needless.search(), *needless.logging()]
    found += slow_ranks(balance, needless.step_s, sites)
    yield from found
    line = max(needless.left, key=needless.left.__getitem__, default=("", ("", 0)))[1]
    elsewhere_s = sum(seconds for (_, other), seconds in needless.left.items() if other != line)
    rest = exchange(line, sum(needless.left.values()), needless.step_s, elsewhere_s)
    for clue in (*rest, *uneven(balance, needless.step_s)):
        clue.comes_last = bool(found)
        yield clue
