"""Explaining a trace that somebody has recorded."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from gradclock.errors import BadInput
from gradclock.profiler import diagnosis, words
from gradclock.profiler.evidence import Clue
from gradclock.profiler.traces import clues, places, reading, summary
from gradclock.profiler.traces.activity import Activity, Cause, activity
from gradclock.profiler.traces.clues import a_step, costliest
from gradclock.profiler.traces.device import Work
from gradclock.profiler.traces.host import UPDATE, Host, own_threads
from gradclock.profiler.traces.places import Marked
from gradclock.profiler.traces.reading import Events, Kind
from gradclock.results.findings import Explanation, TraceFacts

LEAST_SHARE = 0.1
_SCHEDULE = (
    "Record with schedule=torch.profiler.schedule(wait=5, warmup=2, active=5), and call step()."
)
_FIX_OF_THE_LOADER = (
    "Give the DataLoader num_workers, or more of them, with persistent_workers=True. Do once, "
    "before training, whatever is the same in every epoch."
)
_FIX_OF_HOST = (
    "If that is start-up, record later steps. Otherwise move an operator on the CPU to the device "
    "or to the loader's workers, and call no empty_cache() in the loop."
)
_FIX_OF_PYTHON = (
    "If it only logs or tidies up, do it less often. If it prepares data, move it into a "
    "DataLoader's workers. Otherwise write it with operations on whole tensors."
)


def _host_work(found: Activity) -> Iterator[Clue]:
    idle, total = found.idle_by_cause(), found.total_s
    for cause, name, what, fix in (
        (Cause.LOADER, "loader", "waiting for the DataLoader", _FIX_OF_THE_LOADER),
        (Cause.SAVING, "blocking_save", "saving", clues.FIX_OF_SAVING),
        (Cause.PYTHON, "python", "in long stretches outside torch's operators", _FIX_OF_PYTHON),
    ):
        lost = float(idle[cause].sum())
        spent = float((found.seconds + found.waited)[found.cause == cause].sum())
        evidence = f"The host spends {a_step(found, spent)} a step ({spent / total:.0%}) {what}."
        if found.has_device:
            evidence += f" The device is idle for {a_step(found, lost)} of that."
        yield Clue(name, costliest(found, idle[cause]), lost / total, evidence, fix)
    if lost := float(idle[Cause.HOST].sum()):
        host = found.host
        longest = np.bincount(np.where(host.call > 0, host.call, host.asked_for), idle[Cause.HOST])
        evidence = (
            f"The device is idle for {a_step(found, lost)} a step while the host is inside torch "
            f"or the device's runtime, most of all in `{host.events.texts[longest.argmax()]}`."
        )
        yield Clue("host", costliest(found, idle[Cause.HOST]), lost / total, evidence, _FIX_OF_HOST)
    if found.has_device and (lost := float(idle[Cause.LAUNCHES].sum())):
        site, evidence = costliest(found, idle[Cause.LAUNCHES]), clues.launching(found, lost)
        fix = clues.FIX_OF_LAUNCHES
        if 2 * idle[Cause.LAUNCHES][found.in_phase("optimizer")].sum() > lost:
            fix = "Most of that is in the optimizer. Give it fused=True."
        yield Clue("launch_overhead", site, lost / total, evidence, fix)


def _about_steps(found: Activity, marked: Marked) -> Iterator[str]:
    """What a step is here, where that may surprise."""
    host = found.host
    updates = host.events.start[host.events.named(UPDATE) & host.is_own]
    each = ((updates >= host.bounds[0]) & (updates < host.bounds[-1])).sum() / found.steps
    if marked is Marked.NOT:
        yield f"It marks no steps, so all of it is taken as one, with any start-up. {_SCHEDULE}"
    elif marked is Marked.BY_UPDATES:
        yield (
            f"It marks no steps, so they are told by the updates, with {each:.2g} in each. "
            f"Optimizers of one class, on models of one shape, look like one. {_SCHEDULE}"
        )
    elif each and not 0.75 <= each <= 1.25:
        yield f"A step is what lies between two calls of the profiler's step(): {each:.2g} updates."
    times = found.by_step(found.queued + found.idle)
    if times.max() > 2 * times.min():
        yield (
            f"Its steps take from {words.duration(times.min())} to {words.duration(times.max())}, "
            "and all figures are means. What only some do may be rarer in the whole run."
        )


def _lacks(events: Events, work: Work, has_lines: bool) -> Iterator[str]:
    """What the trace cannot tell, and how to record it."""
    if not work.devices:
        yield (
            "It has no kernels. If the job ran on a GPU, these times are only the host's: record "
            "with ProfilerActivity.CUDA among the activities."
        )
    if work.devices > 1:
        yield f"It has kernels on {work.devices} devices. Only the busiest was looked at."
    if not (events.kind == Kind.OPERATOR).any():
        yield (
            "It has no operators, so the phases and the loader are unknown. Record with "
            "ProfilerActivity.CPU among the activities."
        )
    if not has_lines:
        yield "It has no stacks, so no line can be named. Record with with_stack=True."
    elif (events.kind == Kind.FRAME).any():
        yield "Its stacks name functions, so a line is the first of its function."
    if has_lines:
        yield (
            "Recording stacks slows the host, so launches and Python look costlier than they are. "
            "Take the shares from a trace without with_stack."
        )


def read(path: Path) -> tuple[Activity, Work, Marked]:
    """Raises `BadInput` unless the file is a trace."""
    events = reading.read(path)
    is_main, is_own = own_threads(events)
    bounds, marked = places.step_bounds(events, is_main)
    sites, line_of = places.lines_by_text(events)
    host, work = Host(events, is_own, bounds, places.frame_edges(events, line_of)), Work(events)
    if not host.count:
        raise BadInput(f"The events in {path} take no time. Record a few training steps.")
    return activity(host, work, places.placed(host, sites, line_of)), work, marked


def explain(
    path: Path, between_ranks: Callable[[Activity], Iterable[Clue]] = clues.communication
) -> tuple[Explanation, list[str]]:
    """Also what the trace lacks."""
    found, work, marked = read(path)
    suspects = [*_host_work(found), *clues.waits(found), *between_ranks(found)]
    spent = found.by_spot(found.queued + found.idle)
    explanation = Explanation(
        findings=[
            diagnosis.finding_of(clue, found.has_device)
            for clue in sorted(suspects, key=lambda clue: (clue.rank is None, -clue.share))
            if clue.share >= LEAST_SHARE
        ],
        lines=[line for line in diagnosis.line_costs(spent) if line.file],
        modules={},
        phases=diagnosis.shares(spent, lambda spot: spot.phase),
        call_s=found.total_s / found.steps,
        on_gpu=found.has_device,
        workload=path.name,
        dropped=[],
        sources={},
        trace=TraceFacts(
            steps=0 if marked is Marked.NOT else found.steps,
            device=reading.device_name(path) if found.has_device else "",
        ),
    )
    summary.describe(explanation, found)
    return explanation, [
        *_about_steps(found, marked),
        *_lacks(found.host.events, work, bool(explanation["lines"])),
    ]
