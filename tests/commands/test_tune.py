"""`tune`, on a clock that says how fast each change is."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import gradclock
import training_script
from gradclock.cli import main
from gradclock.profiler import tune
from gradclock.profiler.budget import Budget
from gradclock.profiler.requests import Proposal
from gradclock.report import tuning as answers
from gradclock.results.findings import Change
from gradclock.runner.jobs import loops
from support import CASES, shell
from training_script import QUICK, SCRIPT, written

BRIEF = {"workers": 5, "seconds": 0.01}


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On a busy machine threads wait for each other, which would dwarf the other phases' shares."""
    alone = SCRIPT.replace("import torch\n", "import torch; torch.set_num_threads(1)\n")
    monkeypatch.setattr(training_script, "SCRIPT", alone)


@pytest.fixture(autouse=True)
def _few_repeats(monkeypatch):
    """The clock of these tests has next to no noise."""
    monkeypatch.setattr(tune, "_MOST_ON_TRIAL", 3)
    monkeypatch.setattr(tune, "_CLEAR_GAIN", 0)


def test_the_winners_are_measured_together_and_their_patch_passes(step_clock, only_fixes, capsys):
    step_clock.update(freeze=0.5, whole_batches=0.5, workers=0.8, fused=1.5, bf16=0.1)
    only_fixes(*step_clock)
    script = written()
    Path("before.py").write_text(before := Path(script).read_text())
    assert main(["tune", script, *QUICK, "budget=3000"]) == 0
    result = gradclock.load("out")
    changes = {change.name: change for change in result.changes}
    assert {name for name in changes if changes[name].recommended} == {"freeze", "whole_batches"}
    assert result.combined_speedup == pytest.approx(4, rel=0.02)
    assert [name for name in changes if not changes[name].keeps_result] == ["bf16"]
    assert changes["bf16"].outcome == "faster"
    assert "workers" not in changes  # as its rival won
    assert changes["fused"].outcome.endswith("× the time in 1 repeat.")
    assert "+teacher.requires_grad_(False)" in capsys.readouterr().out

    assert Path(script).read_text() == before
    shell("git", "apply", "out/tune.patch")
    assert len(Path(script).read_text().splitlines()) == len(before.splitlines()) + 2
    assert gradclock.compare("before.py", script, **BRIEF).passed


def test_the_copy_that_is_checked_runs_the_edits_to_another_module(step_clock, only_fixes):
    """That module trains differently if its edit is in force."""
    Path("parts.py").write_text(
        "import torch\n\n\ndef adam(weights):\n"
        "    made = torch.optim.Adam(weights, lr=0.01)\n"
        "    made.param_groups[0]['lr'] *= 2 if made.defaults['fused'] else 1\n"
        "    return made\n"
    )
    written(
        "train.py",
        "torch.optim.Adam(student.parameters(), lr=0.01)",
        "__import__('parts').adam(student.parameters())",
    )
    only_fixes("fused")
    [change] = gradclock.tune("train.py", **BRIEF).changes
    assert change.where == "at parts.py:5"
    assert "the lr of `student.weight` is 0.02" in change.outcome


def test_a_change_to_what_a_last_test_reports_is_not_recommended(step_clock, only_fixes):
    step_clock.update(fused=0.5)
    only_fixes("fused")
    last = "print(torch.tensor(2.0 if optimizer.defaults['fused'] else 1.0).item())"
    Path("train.py").write_text(f"{SCRIPT}{last}\n")
    result = gradclock.tune("train.py", **BRIEF)
    assert not result.patch
    assert f"`{last}` reads or saves other values" in " ".join(result.cases.reason.dropna())


def test_a_change_that_fails_after_training_is_listed_with_that_error(step_clock, only_fixes):
    step_clock.update(fused=0.5)
    only_fixes("fused")
    Path("train.py").write_text(f"{SCRIPT}1 / (not optimizer.defaults['fused'])\n")
    result = gradclock.tune("train.py", **BRIEF)
    assert not result.patch
    assert "it fails with ZeroDivisionError" in result.changes[0]["condition"] in result.answer


def test_small_gains_count_where_they_are_sure_together(step_clock, only_fixes):
    step_clock.update(freeze=0.96, fused=0.96)
    only_fixes(*step_clock)
    result = gradclock.tune(written(), budget=3000, **BRIEF)
    assert [change.recommended for change in result.changes] == [True, True]
    assert result.combined_speedup == pytest.approx(1 / 0.96**2, rel=0.01)


@pytest.mark.parametrize(("low", "is_sure"), [(0.98, False), (1.02, True)])
def test_a_part_of_the_patch_that_is_no_sure_gain_says_so(low, is_sure):
    change = Change(name="fused", speedup=1.05, interval=[low, 1.1])
    assert ("no sure gain" in answers._advice(change)) != is_sure


@pytest.mark.parametrize(("factor", "speedup"), [(0.5, 4), (2, 2)])
def test_a_change_that_starts_slowly_is_timed_once_on_top_of_the_winners(
    factor, speedup, step_clock, only_fixes, monkeypatch
):
    step_clock.update(freeze=0.5, fused=factor)
    only_fixes(*step_clock)
    monkeypatch.setattr(Proposal, "starts_slowly", property(lambda fix: fix.name == "fused"))
    result = gradclock.tune(written(), **BRIEF)
    assert list(result.cases.method[-2:]) == ["combined", "and fused"]
    assert result.combined_speedup == pytest.approx(speedup, rel=0.02)
    assert (b"fused=True" in result.patch, b"requires_grad_" in result.patch) == (factor < 1, True)


@pytest.mark.parametrize(("first_s", "second_s", "is_dropped"), [(90, 10, False), (10, 60, True)])
def test_a_late_change_is_not_dropped_for_its_first_compilation(
    first_s, second_s, is_dropped, monkeypatch
):
    monkeypatch.setattr(tune, "time", SimpleNamespace(monotonic=lambda: next(moments)))
    moments = iter([0, first_s, first_s + second_s])
    budget = SimpleNamespace(repeat_s=lambda *_: 10, left_s=lambda: 100)
    rungs, cases = tune._Rungs(2, [], budget), [SimpleNamespace(id=each) for each in range(3)]
    assert [bool(rungs.dropped(cases, [])) for _ in range(3)] == [False, False, is_dropped]


def test_a_lucky_winner_does_not_ride_on_a_late_change(step_clock, only_fixes, monkeypatch):
    def decide(tuning, plain=tune.Tuning.decide):
        assert [fix.name for fix in tuning.winners] == ["freeze"]
        del step_clock["freeze"]
        return plain(tuning)

    step_clock.update(freeze=0.965, fused=0.5)
    only_fixes(*step_clock)
    monkeypatch.setattr(Proposal, "starts_slowly", property(lambda fix: fix.name == "fused"))
    monkeypatch.setattr(tune.Tuning, "decide", decide)
    result = gradclock.tune(written(), budget=3000, **BRIEF)
    assert [change.name for change in result.changes if change.recommended] == ["fused"]
    assert (b"fused=True" in result.patch, b"requires_grad_" in result.patch) == (True, False)


def test_a_change_that_later_code_could_undo_is_listed_apart(step_clock, only_fixes):
    step_clock.update(freeze=0.5)
    only_fixes("freeze")
    late = "    if loss < 0:\n        optimizer.add_param_group({'params': teacher.bias})\n"
    Path("train.py").write_text(SCRIPT + late)
    result = gradclock.tune("train.py", **BRIEF)
    assert not (result.changes[0].recommended or result.patch)
    assert "only if nothing trains those weights later" in result.answer
    assert "train.py:19" in result.changes[0]["condition"]


def test_a_place_that_cannot_be_edited_gets_its_advice_in_words(only_fixes):
    only_fixes("fused")
    written("train.py", "lr=0.01", "lr=0.01, fused=options.epochs < 0 or None")
    answer = gradclock.tune("train.py", **BRIEF).answer
    assert (
        "train.py:10 takes fused from `options.epochs < 0 or None`. Give Adam fused=True" in answer
    )


def test_a_gain_that_does_not_come_again_leaves_no_patch(step_clock, only_fixes, monkeypatch):
    def decide(tuning, plain=tune.Tuning.decide):
        step_clock.clear()
        return plain(tuning)

    step_clock.update(freeze=0.5)
    only_fixes("freeze")
    monkeypatch.setattr(tune.Tuning, "decide", decide)
    assert main(["tune", written(), *QUICK]) == 0
    result = gradclock.load("out")
    assert (result.combined_speedup, result.changes[0].recommended) == (None, False)
    assert "did not confirm" in result.answer
    assert "too small or too unsure" in result.answer
    assert not Path("out/tune.patch").exists()


def test_the_answer_says_which_steps_were_timed(step_clock, only_fixes):
    step_clock.update(freeze=0.5)
    only_fixes("freeze")
    assert "Each side was timed over the same" in gradclock.tune(written(), **BRIEF).answer


def test_a_lack_of_time_to_measure_afresh_is_named(step_clock, only_fixes, monkeypatch):
    def race(job, comparison, checked, sampling, *given, plain=loops.race, **named):
        if comparison.id:  # as if only one repeat had fitted
            sampling = replace(sampling, workers=1)
        return plain(job, comparison, checked, sampling, *given, **named)

    step_clock.update(freeze=0.5)
    only_fixes("freeze")
    monkeypatch.setattr(loops, "race", race)
    answer = gradclock.tune(written(), **BRIEF).answer
    assert answer.startswith("The budget was too short to decide")
    assert "did not confirm" not in answer


def test_a_likely_gain_that_had_too_few_repeats_is_undecided(step_clock, only_fixes, monkeypatch):
    def race(job, comparison, checked, sampling, *given, plain=loops.race, **named):
        if comparison.id:  # two repeats, in which the change gains much and little
            sampling, factors = replace(sampling, workers=2), iter([0.3, 0.9, 0.9])
            step_clock.update(freeze=next(factors))
            named["save"] = lambda: step_clock.update(freeze=next(factors))
        return plain(job, comparison, checked, sampling, *given, **named)

    step_clock.update(freeze=0.5)
    only_fixes("freeze")
    monkeypatch.setattr(loops, "race", race)
    assert main(["tune", written(), *QUICK]) == 3
    assert "too small or too unsure" in gradclock.load("out").answer


def test_a_budget_too_short_for_any_change_says_what_would_do(only_fixes, monkeypatch, capsys):
    only_fixes("freeze")
    monkeypatch.setattr(Budget, "repeat_s", lambda *_: 100)
    assert main(["tune", written(), *QUICK]) == 3
    said, needed = (
        capsys.readouterr(),
        json.loads(Path("out/findings.json").read_text())["budget_needed"],
    )
    assert needed > 700  # seven starts
    assert f"too short to try any change. budget={needed} would do" in said.err
    assert f"too short to decide on train.py. budget={needed} would do" in said.out


@pytest.mark.slow
def test_a_model_is_compiled_and_checked_with_its_dropout(step_clock, only_fixes):
    only_fixes("compile")
    written("train.py", "nn.Linear(4, 2),", "nn.Sequential(nn.Linear(4, 2), nn.Dropout()),")
    [change] = gradclock.tune("train.py", workers=5, budget=2000).changes
    assert (change.outcome, change.keeps_result) == ("no clear gain", True)
    assert change.code.startswith("+student.forward = torch.compile(")


def test_a_factory_is_tuned_too(step_clock, only_fixes):
    step_clock.update(freeze=0.5)
    only_fixes("freeze")
    result = gradclock.tune(f"{CASES}/wasteful/apprentice.py:slow", batch_size=4, **BRIEF)
    assert result.combined_speedup == pytest.approx(2, rel=0.02)
    assert b".requires_grad_(False)" in result.patch
