"""Bringing a library's validation forward, in a run that skips steps."""

import sys
from types import SimpleNamespace

import pytest

from gradclock.runner.loops import hurrying


class Trainer(SimpleNamespace):
    """Stands in for a library's."""


@pytest.mark.parametrize(("every", "then"), [(500, 4), (2, 2), (1000, 1000)])
def test_lightning_validates_soon_unless_it_waits_for_the_epochs_end(every, then, monkeypatch):
    kind = type("Lightning", (Trainer,), {})
    monkeypatch.setitem(sys.modules, "lightning.pytorch", SimpleNamespace(Trainer=kind))
    trainer = kind(val_check_batch=every, num_training_batches=1000)
    hurrying.validate_soon()
    assert trainer.val_check_batch == then


@pytest.mark.parametrize(("strategy", "evaluates"), [("steps", True), ("epoch", False)])
def test_the_trainer_evaluates_next_if_it_counts_steps(strategy, evaluates, monkeypatch):
    kind = type("Transformers", (Trainer,), {})
    monkeypatch.setitem(sys.modules, "transformers.trainer", SimpleNamespace(Trainer=kind))
    control = SimpleNamespace(should_evaluate=False)
    trainer = kind(control=control, args=SimpleNamespace(eval_strategy=strategy))
    hurrying.validate_soon()
    assert trainer.control.should_evaluate == evaluates
