"""The profiler's raw events."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from gradclock.torch_ext.private.versions import serves


class Event(NamedTuple):
    """A profiler event. Times are nanoseconds on the scale of `time.time_ns`."""

    name: str
    start: int
    duration: int
    nbytes: int
    on_gpu: bool
    id: int
    launched_by: int


@serves("Profiling")
def _start_profiler(device: str | None, operators: bool) -> None:
    scopes = set() if operators else {torch._C._profiler.RecordScope.USER_SCOPE}
    profile = torch.autograd.profiler.profile(
        use_device=device, profile_memory=True, use_kineto=True
    )
    config, activities = profile.config(), profile.kineto_activities
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]


@serves("Profiling")
def _stop_profiler() -> list[Event]:
    raw: Any = torch.autograd._disable_profiler()
    cpu, events = torch.autograd.DeviceType.CPU, []
    for e in raw.events():
        ids = e.correlation_id(), e.linked_correlation_id()
        events.append(
            Event(e.name(), e.start_ns(), e.duration_ns(), e.nbytes(), e.device_type() != cpu, *ids)
        )
    return sorted(events, key=lambda event: event.start)


@contextmanager
def profiled(device: str | None = None, operators: bool = True) -> Iterator[list[Event]]:
    """Fill the list, on exit, with operators, kernels and `[memory]` events, oldest first.

    This reads the raw events: the public profiler takes minutes to build its tree of a large run.
    """
    events: list[Event] = []
    _start_profiler(device, operators)
    try:
        yield events
    finally:
        events += _stop_profiler()
