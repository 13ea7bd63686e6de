"""An activity as the figures that `findings.json` keeps."""

from itertools import pairwise

import numpy as np

from gradclock.profiler.traces.activity import Activity, Cause
from gradclock.results.findings import Explanation, OperatorCost, StepTimeline

_MOST_OPERATORS = 20
_BINS = 400
_PLAIN_NAMES = {"record_param_comms": "exchanges between ranks"}


def _operators(activity: Activity) -> list[OperatorCost]:
    """By their kernels' time, or without a device by their own."""
    host = activity.host
    amounts = activity.queued if activity.has_device else activity.seconds
    seconds = np.bincount(host.operator, amounts)
    seconds[0] = 0
    names = {
        number: host.events.texts[number] for number in np.argsort(-seconds)[: 2 * _MOST_OPERATORS]
    }
    return [
        OperatorCost(
            name=_PLAIN_NAMES.get(name, name.removeprefix("aten::")),
            seconds=float(seconds[number]) / activity.steps,
            share=float(seconds[number]) / activity.total_s,
        )
        for number, name in names.items()
        if seconds[number] and not name.startswith("ProfilerStep#")
    ][:_MOST_OPERATORS]


def _timeline(activity: Activity, first: int, last: int) -> StepTimeline:
    """Of the segments from `first` to before `last`."""
    lasted = (activity.seconds + activity.waited)[first:last]
    edges = np.concatenate([[0], np.cumsum(lasted)])
    idle = np.concatenate([[0], np.cumsum(activity.idle[first:last])])
    bins = np.linspace(0, edges[-1], _BINS + 1)
    busy = 1 - np.diff(np.interp(bins, edges, idle)) / np.diff(bins)
    phases = []
    for index in first + np.searchsorted(edges, (bins[1:] + bins[:-1]) / 2) - 1:
        spot = activity.spots[activity.spot[index]]
        is_waiting = activity.cause[index] == Cause.WAIT
        phases.append("waiting" if is_waiting else spot.phase if spot else "other")
    changes = [i for i in range(_BINS) if not i or phases[i] != phases[i - 1]]
    return StepTimeline(
        seconds=float(edges[-1]),
        host=[(phases[i], i / _BINS) for i in changes],
        device=busy.clip(0, 1).round(2).tolist() if activity.has_device else [],
    )


def describe(explanation: Explanation, activity: Activity) -> None:
    """Add what only a trace tells. The timeline is of the step of median length."""
    ranges = list(pairwise(np.searchsorted(activity.host.edges, activity.host.bounds)))
    lasted = activity.seconds + activity.waited
    first, last = sorted(ranges, key=lambda ends: lasted[slice(*ends)].sum())[len(ranges) // 2]
    explanation["timeline"] = _timeline(activity, first, last)
    explanation["operators"] = _operators(activity)
    if activity.has_device:
        idle = [(c.name.lower(), float(s.sum())) for c, s in activity.idle_by_cause().items()]
        idle.sort(key=lambda item: -item[1])
        explanation["device_busy"] = activity.busy
        explanation["idle"] = {name: s / activity.total_s for name, s in idle if s}
