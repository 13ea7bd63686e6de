"""Finding the line at which float64 enters, where that ran earlier: in the factory or on import."""

from contextlib import suppress
from typing import Any

import torch

from gradclock.profiler.charges import Site
from gradclock.profiler.operators import storage_id
from gradclock.runner.cases import PlannedCase
from gradclock.runner.factories.built import BuiltCase
from gradclock.runner.factories.importing import forget_user_modules
from gradclock.torch_ext import batch
from gradclock.torch_ext.frames import Line, calling_line
from gradclock.torch_ext.private import OperatorMode


class _Float64(OperatorMode):
    """Follows each float64 tensor back to the earliest line that made one of its ancestors."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[int, tuple[int, Line | None]] = {}
        self.weights: dict[Line | None, int] = {}  # elements computed from each origin
        self.count = 0

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        result = op(*args, **kwargs)
        made, given = (_wide(tree) for tree in (result, args))
        self.count += 1
        known = [self.origins[key] for key in given if key in self.origins]
        origin = min(known, key=lambda o: o[0]) if known else (self.count, calling_line())
        self.origins.update(dict.fromkeys(made, origin))
        self.weights[origin[1]] = self.weights.get(origin[1], 0) + sum(made.values())
        return result


def _wide(tree: Any) -> dict[int, int]:
    tensors = [t for t in batch.tensors(tree) if t.dtype == torch.float64 and not t.is_sparse]
    return {storage_id(t): t.numel() for t in tensors}


def float64_entry(planned: PlannedCase, otherwise: Site) -> Site:
    forget_user_modules()
    with suppress(Exception), _Float64() as tracker:  # some loaders refuse to run under a mode
        built = BuiltCase(planned)
        tracker.weights.clear()
        built.problem.loss(*built.problem.data)
        if line := max(tracker.weights, key=tracker.weights.__getitem__):
            return Site(line[0], line[1], "")
    return otherwise
