"""The causes that an activity shows by itself: waits, uploads, saving, other ranks, launches."""

from collections.abc import Iterator

import numpy as np

from gradclock.profiler import words
from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Clue
from gradclock.profiler.traces.activity import Activity, Cause
from gradclock.profiler.traces.host import commonest

_MOST_WAITS = 8  # lines whose cost is worked out
_LATER = "Keep the value on the device, and read it only every so many steps."
_WHERE = "Use torch.where, or multiply by the mask, so that no size depends on the values."
# By the operator that Python called: what it does, and the fix.
_READS = {
    **dict.fromkeys(("item", "_local_scalar_dense"), ("reads one value", _LATER)),
    **dict.fromkeys(("to", "_to_copy", "copy_"), ("copies a tensor to the host", _LATER)),
    **dict.fromkeys(("index", "index_put_"), ("indexes with a boolean mask", _WHERE)),
    "is_nonzero": ("tests a tensor", "Use torch.where, or test it only every so many steps."),
    "": ("calls synchronize()", "Remove it, or wait only where a clock is read."),
}
_FIX_OF_AN_UPLOAD = (
    "For a batch, give the DataLoader pin_memory=True, and copy with non_blocking=True. Make any "
    "other tensor on the device, or keep it there."
)
FIX_OF_LAUNCHES = (
    'Use a larger batch, or launch less with torch.compile, whose mode="reduce-overhead" replays '
    "a CUDA graph."
)
FIX_OF_SAVING = (
    "Save less often, or in the background with torch.distributed.checkpoint.async_save."
)


def costliest(activity: Activity, amounts: np.ndarray) -> Site:
    lines: dict[Site, float] = {}
    for spot, amount in activity.by_spot(amounts).items():
        lines[spot.site] = lines.get(spot.site, 0) + amount
    return max(lines, key=lines.__getitem__, default=Site("", 0, ""))


def a_step(activity: Activity, seconds: float) -> str:
    return words.duration(seconds / activity.steps)


def _waiting_places(activity: Activity) -> list[np.ndarray]:
    """The waits of each line, or without lines of each operator. The longest come first."""
    waiting = np.flatnonzero(activity.cause == Cause.WAIT)
    places: dict[object, list[int]] = {}
    for index in waiting.tolist():
        if spot := activity.spots[activity.spot[index]]:
            place = spot.site[:2] if spot.site.file else activity.host.asked_for[index]
            places.setdefault((place, spot.phase == "transfer"), []).append(index)
    cost = activity.waited + activity.seconds
    longest = sorted(places.values(), key=lambda indices: -cost[indices].sum())[:_MOST_WAITS]
    return [np.bincount(indices, minlength=activity.host.count) > 0 for indices in longest]


def _count(activity: Activity, segments: np.ndarray) -> str:
    """How often they come in a step. The waits within one operator count once."""
    count = len(np.unique(activity.host.operator_number[segments]))
    steps = max(1, int(np.count_nonzero(activity.by_step(segments.astype(int)))))
    times = words.times(max(1, round(count / steps)))
    if steps < activity.steps:
        return f"{times} in each of {steps} of {activity.steps} steps".removeprefix("once ")
    return f"{times} a step"


def _upload(activity: Activity, site: Site, waits: np.ndarray) -> tuple[str, float]:
    """What the uploads at these waits' line are, and the device's time for them."""
    here = np.array([bool(s and s.site[:2] == site[:2]) for s in activity.spots])[activity.spot]
    nbytes, seconds = activity.uploaded_bytes[here].sum(), float(activity.uploaded[here].sum())
    source = "pageable memory" if activity.pageable_bytes[here].sum() else "the host"
    return (
        f"It copies from {source} to the device {_count(activity, waits)}: "
        f"{words.size(nbytes / activity.steps)} in {a_step(activity, seconds)}.",
        seconds,
    )


def _read(activity: Activity, waits: np.ndarray) -> tuple[str, str]:
    """What the line does, and the fix."""
    texts = activity.host.events.texts
    name = texts[commonest(activity.host.asked_for[waits])].removeprefix("aten::")
    what, fix = _READS.get(name, (f"needs a result of `{name}`", f"Avoid `{name}` in each step."))
    if fix == _LATER and any("non_finite_check" in text for text in texts):
        fix += " A GradScaler's step waits too, unless the optimizer has fused=True."
    return f"It {what} {_count(activity, waits)}.", fix


def waits(activity: Activity) -> Iterator[Clue]:
    """A wait's cost is the idle time that it would cause without the others, but for rarer ones."""
    every, seen_idle = activity.cause == Cause.WAIT, float(activity.idle.sum())
    if not every.any():
        return
    with_all, places = activity.idle_without(np.zeros_like(every)), _waiting_places(activity)
    steps = [np.count_nonzero(activity.by_step(own.astype(int))) for own in places]
    for own, count in zip(places, steps, strict=True):
        rarer = [place for place, other in zip(places, steps, strict=True) if 2 * other < count]
        gone = every & ~np.any([np.zeros_like(every), *rarer], axis=0)
        alone = min(seen_idle, with_all - activity.idle_without(own))
        together = activity.idle_without(gone & ~own) - activity.idle_without(gone)
        lost = max(alone, min(seen_idle, together))
        site = costliest(activity, own.astype(float))
        if activity.in_phase("transfer")[own].any():
            what, copy_s = _upload(activity, site, own)
            cause, fix = "host_copies", _FIX_OF_AN_UPLOAD
        else:
            what, fix = _read(activity, own)
            cause, copy_s = "host_wait", 0.0
        evidence = (
            f"{what} The host waits {a_step(activity, activity.waited[own].sum())} there, and then "
            f"has nothing queued, which loses {a_step(activity, lost)} of overlap."
        )
        if alone < lost / 2:
            evidence += " That is gained only once the step's other waits are gone too."
        yield Clue(cause, site, (lost + copy_s) / activity.total_s, evidence, fix, is_overlap=True)


def communication(activity: Activity) -> Iterator[Clue]:
    if lost := float(activity.blocked.sum()):
        yield Clue(
            "communication",
            costliest(activity, activity.blocked),
            lost / activity.total_s,
            f"For {a_step(activity, lost)} a step nothing runs but an exchange with other ranks, "
            "or the wait for one.",
            "Explain a folder of all the ranks' traces, to see if one of them is slow. Otherwise "
            "exchange less often, with no_sync() while gradients accumulate, or a larger batch.",
            is_overlap=True,
        )


def launching(activity: Activity, idle_s: float) -> str:
    """The evidence that a step is bound by launches, which leave the device idle for so long."""
    count = activity.launches.sum()
    return (
        f"The device works for {activity.busy:.0%} of a step, on {count / activity.steps:,.0f} "
        f"kernels of {words.duration(activity.queued.sum() / count)} each. For "
        f"{a_step(activity, idle_s)} it waits for the host to launch the next."
    )
