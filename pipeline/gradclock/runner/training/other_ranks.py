"""What an edit may mean to leave to the first rank: an average, or loading the best weights."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from gradclock.runner.training.messages import Measure, Part
from gradclock.runner.training.state import State

_FAR_OFF = 0.01  # of a tensor's change


class OtherRank:
    """A rank beside the first. What it may never read is no difference, and no pass either."""

    def __init__(self, state: State, partners: Mapping[str, str], stack: ExitStack) -> None:
        self.state, self.partners = state, partners
        self.called = WeakSet[nn.Module]()
        self.outdated = ""  # the first such tensor that is far off
        stack.enter_context(register_module_forward_pre_hook(self._note))

    def _note(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            self.called.add(module)

    def in_use(self, measures: Iterable[Measure]) -> list[Measure]:
        """Leaves out its last weights, and the buffers and averages of models that it never ran."""
        names = {self.partners.get(own) for own in self.state.names_in(self.called)}
        used = []
        for measure in measures:
            is_idle = measure.part == Part.STATE and measure.name not in names
            is_last = measure.place.is_end and measure.part in (Part.WEIGHT, Part.STATE)
            if not (is_idle or is_last):
                used.append(measure)
            elif measure.error > _FAR_OFF:
                self.outdated = self.outdated or measure.name
        return used
