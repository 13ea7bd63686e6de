"""The profiler, without the tree of events that takes its public form minutes on a large run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint

from gradclock.torch_ext.private.versions import serves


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
def _stop_profiler() -> Any:
    return torch.autograd._disable_profiler()


@serves("Profiling")
def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


@contextmanager
def traced(path: Path, device: str | None = None) -> Iterator[None]:
    """Write a trace of the operators, the memory and this kind of device's kernels."""
    _start_profiler(device, operators=True)
    try:
        yield
    finally:
        _stop_profiler().save(str(path))


@contextmanager
def memory_changes() -> Iterator[list[int]]:
    """Fill the list, on exit, with the bytes that tensors took or gave back, oldest first."""
    changes: list[int] = []
    _start_profiler(None, operators=False)
    try:
        yield changes
    finally:
        events = sorted(_stop_profiler().events(), key=lambda event: event.start_ns())
        changes += [event.nbytes() for event in events if event.name() == "[memory]"]
