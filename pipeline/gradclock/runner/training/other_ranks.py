"""What an edit may leave to the first rank: an average or a copy that the others never use."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from gradclock.runner.training.messages import Measure, Part
from gradclock.runner.training.state import State
from gradclock.torch_ext import private

_FAR_OFF = 0.01  # of a tensor's change


class OtherRank:
    """Watches which modules a rank beside the first calls. Compiled code hides its calls."""

    def __init__(self, state: State, partners: Mapping[str, str], stack: ExitStack) -> None:
        self.state, self.partners = state, partners
        self.called = WeakSet[nn.Module]()
        self.has_called_since_update = self.has_evaluated = False
        self.held_back = defaultdict[str, list[Measure]](list)  # by the tensor's name
        stack.enter_context(register_module_forward_pre_hook(self._note))

    def _note(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            self.called.add(module)
            self.has_called_since_update = True
            self.has_evaluated |= not (module.training and torch.is_grad_enabled())

    def may_use_last_weights(self, loads_after_last_call: bool) -> bool:
        """Whether it matters what this rank ends with."""
        is_used = self.has_called_since_update and not loads_after_last_call
        return is_used or bool(private.compilations())

    def in_use(self, measures: Iterable[Measure]) -> list[Measure]:
        """Those of a buffer or an average are held back until this rank has called its model."""
        used = list[Measure]()
        for measure in measures:
            (self.held_back[measure.name] if measure.part == Part.STATE else used).append(measure)
        for own in self.state.names_in(self.called):
            used += self.held_back.pop(self.partners.get(own, ""), [])
        return used

    def outdated(self) -> str:
        """A held-back tensor that is far off, if a model that this rank evaluates may hold it."""
        if not (self.has_evaluated or private.compilations()):
            return ""
        names = (m.name for some in self.held_back.values() for m in some if m.error > _FAR_OFF)
        return next(names, "")
