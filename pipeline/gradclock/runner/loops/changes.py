"""Making a target's edits inside its worker, with no change to the user's files."""

import pickle
from collections.abc import Sequence

from torch import nn

from gradclock.runner.cases import Edit


class Change:
    """What an `Edit` holds. It lasts for the rest of the process."""

    def at_start(self) -> None:
        """Called before the user's code runs."""

    def on_model(self, number: int, model: nn.Module) -> None:
        """Called before each model's first forward pass. They are numbered in that order."""


class Changes:
    """Several edits, which are started as this is made."""

    def __init__(self, edits: Sequence[Edit]) -> None:
        self.each: list[Change] = [pickle.loads(edit.pickled) for edit in edits]
        for change in self.each:
            change.at_start()

    def on_model(self, number: int, model: nn.Module) -> None:
        for change in self.each:
            change.on_model(number, model)
