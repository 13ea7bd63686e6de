"""The modules that a rank calls. What it never uses, an edit may leave to the first rank."""

from contextlib import ExitStack
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


class Calls:
    def __init__(self) -> None:
        self.modules = WeakSet[nn.Module]()
        self.has_any_since_update = False
        self.has_evaluated = False  # any model, into which it may have put any weights

    def watch(self, stack: ExitStack) -> None:
        stack.enter_context(register_module_forward_pre_hook(self._note))

    def _note(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            self.modules.add(module)
            self.has_any_since_update = True
            self.has_evaluated |= not (module.training and torch.is_grad_enabled())
