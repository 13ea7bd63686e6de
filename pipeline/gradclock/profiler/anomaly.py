"""Anomaly detection while a loop is observed: where it is turned on, and holding it off."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from gradclock.torch_ext.frames import Line, calling_line
from gradclock.torch_ext.patching import around


class AnomalySwitch:
    """A loop may turn it on once, or around each step."""

    def __init__(self) -> None:
        self.line: Line | None = None
        self._is_held_off = False

    @property
    def is_used(self) -> bool:
        return bool(self.line) or torch.is_anomaly_enabled()

    def _set(self, plain: Any, enabled: bool, *more: Any) -> None:
        if enabled and not self._is_held_off:
            self.line = self.line or calling_line()
        plain(enabled and not self._is_held_off, *more)

    def watching(self) -> AbstractContextManager[None]:
        return around(torch, "set_anomaly_enabled", self._set)

    @contextmanager
    def held_off(self) -> Iterator[None]:
        """Its own search for NaN would pass for the model's work."""
        before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        self._is_held_off = True
        torch.set_anomaly_enabled(False)
        try:
            yield
        finally:
            self._is_held_off = False
            torch.set_anomaly_enabled(*before)
