"""Runs a script for some backward passes, with no part of gradclock. Saves its time and weights.

    plain_timer.py FILE PASSES NUDGE SCRIPT [ITS ARGUMENTS]

With 0 passes it runs for `SECONDS`. Before the timed ones, it multiplies the weights by 1 + NUDGE.
With SAME_MASKS in the environment, dropout's mask does not depend on a tensor's layout.
"""

import gc
import os
import random
import runpy
import sys
import time

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

SECONDS, UNTIMED = 5, 8  # the first passes may compile


class Timer:
    def __init__(self, file: str, passes: int, nudge: float) -> None:
        self.file, self.passes, self.nudge = file, passes, nudge
        self.times, self.optimizers, self.parameters = [], {}, []
        register_optimizer_step_post_hook(lambda made, *_: self.optimizers.setdefault(made))
        register_module_parameter_registration_hook(lambda _, __, new: self.parameters.append(new))

    def _start(self) -> None:
        """A script with no optimizer updates its modules, or other tensors, by hand."""
        held = [w for o in self.optimizers for group in o.param_groups for w in group["params"]]
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        self.weights = held or self.parameters + [
            t for t in tensors if t.is_leaf and t.requires_grad
        ]
        self.first = self._values()
        for weight in self.weights:
            weight.data *= 1 + self.nudge

    def _values(self) -> torch.Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.weights])

    def finish(self) -> None:
        found = {"passes": len(self.times), "seconds": self.times[-1] - self.times[UNTIMED]}
        torch.save(found | {"first": self.first, "last": self._values()}, self.file)
        os._exit(0)

    def count(self) -> None:
        if len(self.times) == UNTIMED:
            self._start()
        self.times.append(time.perf_counter())
        is_late = len(self.times) > 2 * UNTIMED and self.times[-1] - self.times[UNTIMED] > SECONDS
        if len(self.times) == self.passes or (is_late and not self.passes):
            self.finish()


def draw_masks_in_order() -> None:
    plain = torch.nn.functional.dropout

    def dropout(
        input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        return input * plain(input.new_ones(input.shape), p, training)

    torch.nn.functional.dropout = dropout


def main(file: str, passes: str, nudge: str, *command: str) -> None:
    timer, plain = Timer(file, int(passes), float(nudge)), torch.Tensor.backward

    def backward(*given: object, **named: object) -> None:
        plain(*given, **named)
        timer.count()

    torch.Tensor.backward = backward
    if "SAME_MASKS" in os.environ:
        draw_masks_in_order()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    sys.argv, sys.path[0] = list(command), os.path.dirname(os.path.abspath(command[0]))
    runpy.run_path(command[0], run_name="__main__")
    timer.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
