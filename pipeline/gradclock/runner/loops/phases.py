"""Timing the phases of a loop that is not ours."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradclock.runner.loops.steps import Listener, Steps
from gradclock.torch_ext import private
from gradclock.torch_ext.patching import around


class PhaseTimer(Listener):
    """Adds up each phase's seconds, and waits for the device where one ends.

    Between the loader, backward and the optimizer, a stretch is `forward` if it builds a graph,
    and `other` if it does not. Either that or the loader is `validation` under `no_grad`.
    """

    def __init__(self, steps: Steps, waits: bool = True) -> None:
        """Without `waits`, the times are the host's."""
        self.waits = waits
        self.steps, self.seconds = steps, defaultdict[str, float](float)
        self.inside: list[str] = []

    def start(self, frame: FrameType) -> None:
        self.since, self.number = self.steps.now(), private.next_sequence_number()

    def _end_stretch(self) -> None:
        if self.waits:
            self.steps.device.wait()
        now, number = self.steps.now(), private.next_sequence_number()
        if self.inside[-1:] not in ([], ["closure"]):
            phase = self.inside[-1]
        elif number > self.number:
            phase = "forward"
        else:
            phase = "other"
        if phase in ("data", "other") and not torch.is_grad_enabled():
            phase = "validation"
        self.seconds[phase] += now - self.since
        self.since, self.number = now, number

    def stop(self) -> None:
        self._end_stretch()

    def enter(self, phase: str, subject: Any) -> None:
        self._end_stretch()
        self.inside.append(phase)

    def leave(self, phase: str, result: Any) -> None:
        self._end_stretch()
        self.inside.pop()

    def may_validate(self) -> None:
        self._end_stretch()
        self.before_validation = dict(self.seconds)

    def validated(self) -> None:
        self._end_stretch()
        spent = sum(self.seconds.values()) - sum(self.before_validation.values())
        self.seconds = defaultdict(float, self.before_validation)
        self.seconds["validation"] += spent

    def _move(self, plain: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (tensor.is_cpu and self.steps.is_between_phases):
            return plain(tensor, *args, **kwargs)
        self.steps.device.wait()
        began, moved = self.steps.now(), plain(tensor, *args, **kwargs)
        if not moved.is_cpu:
            self.steps.device.wait()
            seconds = self.steps.now() - began
            self.seconds["transfer"] += seconds
            self.since += seconds
        return moved

    @contextmanager
    def timing_transfers(self) -> Iterator[None]:
        """A script moves its batch itself, wherever it likes. Compiled code must not meet this."""
        with ExitStack() as stack:
            for name in () if private.compilations() else ("to", "cuda"):
                stack.enter_context(around(Tensor, name, self._move))
            yield
