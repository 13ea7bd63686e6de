"""The check that two scripts train alike, on one edit of each kind. `make mutations` has more."""

import json
from pathlib import Path

import pytest
from mutations import mutants

import gradclock
from gradclock.measure.race import Race

MUTANTS = {mutant.name: mutant for mutant in mutants()}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(Race, "repeats", lambda *_: [])


def check(original, edited):
    Path("old.py").write_text(original)
    Path("new.py").write_text(edited)
    gradclock.compare("old.py", "new.py", out="out", tracking=False, report=False)
    return json.loads(Path("out/run.json").read_text())["check"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("diffusion: detached behind the zero layer", "in step 2, `model.enter.bias` gets no"),
        ("diffusion: average's decay", "the change in `average."),
        ("diffusion: scheduler dropped", "the last_epoch of `scheduler` (Cosine"),
        ("by_hand: momentum", "in step 3, the change in `weights["),
        ("by_hand: penalty off by 2%", "in step 1, the gradient of `weights[0]`"),
        ("classifier: scheduler dropped", "after 1 epoch, the last_epoch of `scheduler`"),
        ("classifier: left in eval mode", "after 1 epoch, it has no dropout"),
        ("classifier: running statistics", "the change in `model.norm.running_mean`"),
        ("classifier: dropout rate", "it has dropout at rate 0.2 "),
        ("classifier: not shuffled", "its loader gives another batch"),
        ("language: decay on the wrong group", "the weight_decay of `model.tokens.weight` is 0,"),
        ("language: checkpoint with new masks", "in step 1, the gradient of `model.blocks["),
        ("policy: twice the updates", "in step 9"),
        ("recommender: no clamp at the epoch's end", "after 1 epoch, the change in `items.weight`"),
        ("physics: second stage's rate", "the lr of `net[0].weight` is 1, and not 0.5"),
        ("autoencoder: another type", "autocast to float16"),
    ],
)
def test_a_wrong_edit_fails(name, said):
    assert said in check(MUTANTS[name].original, MUTANTS[name].edited)["difference"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("classifier: channels last", marks=pytest.mark.end_to_end),
        "classifier: no loader",
        "diffusion: renamed",
        "language: fused attention",
        "language: reentrant checkpoint",
        "language: other checkpoint",
        "autoencoder: fused optimizer",
        "autoencoder: no scaler",
        "recurrent: dropout on the last output only",
        "recurrent: batches listed first",
        "recommender: loader workers",
        "policy: fused optimizer",
    ],
)
def test_a_right_edit_passes(name):
    found = check(MUTANTS[name].original, MUTANTS[name].edited)
    assert (found["difference"], found["unchecked"]) == ("", "")
    assert found["steps"] >= 16
    assert found["error"] < 1e-5


def test_a_scheduler_that_is_gone_before_it_acted_leaves_the_edit_unchecked():
    original = MUTANTS["classifier: scheduler dropped"].original.replace("zer, 1, ", "zer, 90, ")
    edited = "\n".join(line for line in original.splitlines() if "scheduler" not in line[:20])
    assert "only one side has `scheduler` (StepLR)" in check(original, edited)["unchecked"]
