"""Hurrying a loop that runs only for our sake on to its epochs' ends."""

import sys
from collections.abc import Iterator
from typing import Any

from gradclock.runner.loops.steps import Steps, alive

_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
_SOON = 4  # batches


def _trainers(*modules: str) -> list[Any]:
    kinds = [sys.modules[name].Trainer for name in modules if name in sys.modules]
    return [trainer for kind in kinds for trainer in alive(kind)]


def validate_soon() -> None:
    """From within a step. A library that validates after so many steps counts none that we skip."""
    for trainer in _trainers(*_LIGHTNING):
        if _SOON < (trainer.val_check_batch or 0) != trainer.num_training_batches:
            trainer.val_check_batch = _SOON
    for trainer in _trainers("transformers.trainer"):
        trainer.control.should_evaluate |= trainer.args.eval_strategy == "steps"


def hurried(steps: Steps, most: int = 12) -> Iterator[None]:
    """Take a step for each item, and the epoch that is running ends as soon as it may.

    There are no items where no epoch can be cut. After the first, the loop may not use the network.
    """
    if not steps.iterations.can_be_cut:
        return
    steps.guard_the_network()
    trainers = [t for t in _trainers(*_LIGHTNING) if t.val_check_batch == t.num_training_batches]
    for _ in range(most):
        epochs = steps.iterations.main_epochs()
        for each in epochs[-2:]:
            each.must_end |= each.last == len(steps.history) - 1
        for trainer in trainers:  # it counts batches to know an epoch's end
            trainer.val_check_batch = epochs[-1].cut_length
        yield
