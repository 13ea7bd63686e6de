"""The settings of optimizers and schedulers, which two loops must have in common."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Settings = Mapping[str, object]
_HOW = "foreach", "fused", "capturable", "differentiable"  # these choose a kernel
_RESULTS = "best", "num_bad_epochs", "cooldown_counter"  # these follow a validation loss


class Schedule(NamedTuple):
    name: str
    kind: str
    settings: Settings
    best: float  # of the values that it has been given, if it follows one

    def __str__(self) -> str:
        return f"`{self.name}` ({self.kind})"


def of_group(optimizer: Optimizer, group: dict[str, Any]) -> Settings:
    settings: dict[str, object] = {"optimizer": type(optimizer).__name__}
    for name, value in group.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            settings[name] = value.item()
        elif isinstance(value, int | float):
            settings[name] = value
        elif isinstance(value, tuple | list) and all(isinstance(v, int | float) for v in value):
            settings[name] = tuple(value)
    return {name: value for name, value in settings.items() if name not in _HOW}


def of_scheduler(name: str, scheduler: LRScheduler) -> Schedule:
    """Its `last_epoch` shows a missing step long before the rate would."""
    settings: dict[str, object] = {}
    for key, value in vars(scheduler).items():
        if key.startswith("_") or key in _RESULTS:
            continue
        if key == "milestones":
            settings[key] = tuple(sorted(value))
        elif isinstance(value, int | float | str):
            settings[key] = value
    return Schedule(name, type(scheduler).__name__, settings, getattr(scheduler, "best", 0.0))


def _is_same(ours: object, theirs: object) -> bool:
    if isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        return all(map(_is_same, ours, theirs))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-15)
    return ours == theirs


def _text(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def difference(ours: Settings, theirs: Settings, owner: str = "") -> str:
    """The first among the settings that both have."""
    for name in ours:
        if name in theirs and not _is_same(ours[name], theirs[name]):
            what = f"the {name} of {owner}" if owner else name
            return f"{what} is {_text(ours[name])}, and not {_text(theirs[name])}"
    return ""


def other_metric(ours: Sequence[Schedule], theirs: Sequence[Schedule]) -> str:
    """Such a scheduler may act on the difference many epochs later."""
    for own, other in zip(ours, theirs, strict=False):
        if own.kind == other.kind and not math.isclose(own.best, other.best, rel_tol=1e-3):
            return f"{other} is given {own.best:.4g}, and not {other.best:.4g}"
    return ""


def compare_schedules(ours: Sequence[Schedule], theirs: Sequence[Schedule]) -> tuple[str, str]:
    """The first difference, and the first scheduler whose kind only one side has."""
    free, alone, found = list(ours), [], ""
    for other in theirs:
        alike = sorted(
            (s for s in free if s.kind == other.kind), key=lambda s: s.name != other.name
        )
        if alike:
            free.remove(alike[0])
            found = found or difference(alike[0].settings, other.settings, str(other))
        else:
            alone.append(other)
    return found, str(next(iter(alone + free), ""))
