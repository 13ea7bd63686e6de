"""`max_memory=`: what the gate makes of peaks and growth, and taking a script to its end."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from gradclock.methods.catalogue import MethodSpec
from gradclock.results.axes import Case
from gradclock.results.memory import Addition, Outlook
from gradclock.runner.cases import PlannedCase, Sampling, Target
from gradclock.runner.jobs import ends, memory_gate
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.training.messages import Kept, Pace, Rushed
from gradclock.runner.training.verdict import missed_branch
from gradclock.runner.workers.processes import ask_once, zygote
from gradclock.runner.workers.requests import RushToEnd

MB = 2**20
STEADY = Outlook([], 20, 0)
USUAL = Rushed(400 * MB, skipped=1)


def held(old=STEADY, new=STEADY, reached=(), timed=(400, 400)):
    rows = [
        SimpleNamespace(case=case, workload=f"side{case}.py", peak_bytes=peak * MB)
        for case, peak in enumerate(timed)
    ]
    run = SimpleNamespace(rows=rows, meta={"passed": True})
    memory_gate.hold(run, {0: old, 1: new}, 0.1, reached)
    [run.outcome] = [key for key in ("passed", "over_memory", "unchecked") if run.meta.get(key)]
    return run


BUFFER, LEAK = Addition("`buffer`", 260_000, None, False), Addition("`log`", 25_000, None, True)


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ([BUFFER], [BUFFER._replace(rate=270_000)], "passed"),
        ([BUFFER], [BUFFER, LEAK], "over_memory"),
        ([BUFFER], [BUFFER, LEAK._replace(is_sure=False)], "unchecked"),
        ([BUFFER], [BUFFER._replace(keeper="`renamed`")], "passed"),
        ([LEAK], [LEAK], "passed"),
        ([], [LEAK._replace(most=30 * MB)], "passed"),
        ([], [LEAK._replace(most=50 * MB)], "over_memory"),
        ([], None, "over_memory"),
    ],
)
def test_the_gate_fails_what_surely_outgrows_it_and_passes_nothing_in_doubt(old, new, outcome):
    assert held(Outlook(old, 20, 0), new is not None and Outlook(new, 20, 0)).outcome == outcome


@pytest.mark.parametrize(
    ("rate", "may_end_sooner", "outcome", "steps"),
    [
        (1000, False, "over_memory", 10**6),
        (1000, True, "unchecked", 10**6),
        (9000, True, "over_memory", 10**4),
    ],
)
def test_a_script_that_may_end_early_is_not_failed_for_its_far_end(
    rate, may_end_sooner, outcome, steps
):
    end = Rushed(400 * MB, skipped=10**6, may_end_sooner=may_end_sooner)
    run = held(new=Outlook([LEAK._replace(rate=rate)], 20, 0), reached=[end, end])
    assert (run.outcome, run.meta["outgrows_in"]) == (outcome, steps)


@pytest.mark.parametrize(
    ("timed", "at_the_end", "outcome"),
    [
        ((400, 400), (400, 435), "passed"),
        ((400, 400), (400, 445), "over_memory"),
        ((400, 430), (400, 460), "over_memory"),
        ((410, 935), (930, 975), "passed"),
        ((400, 500), (380, 380), "over_memory"),
    ],
)
def test_the_peaks_are_those_of_the_whole_scripts(timed, at_the_end, outcome):
    run = held(reached=[Rushed(peak * MB) for peak in at_the_end], timed=timed)
    assert run.outcome == outcome
    assert [row.peak_bytes / MB for row in run.rows] == list(map(max, timed, at_the_end))


def test_a_late_peak_and_growth_add_up_and_count_once():
    new = Outlook([LEAK._replace(rate=MB, most=30 * MB)], 20, 0)
    assert held(new=new, reached=[USUAL, Rushed(430 * MB, steps=500)]).outcome == "passed"
    assert held(new=new, reached=[USUAL, Rushed(460 * MB, steps=500)]).outcome == "over_memory"


def test_a_run_with_no_step_skipped_needs_no_forecast():
    new, whole = Outlook([LEAK._replace(is_sure=False)], 20, 0), Rushed(400 * MB)
    assert held(new=new, reached=[whole, whole]).outcome == "passed"
    assert held(new=new, reached=[whole, Rushed(450 * MB)]).outcome == "over_memory"


def test_rises_that_skipped_steps_may_repeat_leave_the_gate_in_doubt():
    rising = USUAL._replace(kept=Kept(12 * MB, 8 * MB, 300 * MB))
    assert held(reached=[USUAL, rising]).outcome == "unchecked"
    assert held(reached=[rising, rising]).outcome == "passed"
    assert held(reached=[USUAL, USUAL._replace(kept=Kept(MB, MB, 30 * MB))]).outcome == "passed"


@pytest.mark.parametrize(
    ("seconds", "pace"), [(20, Pace.FINISHING), (60, Pace.SKIPPING), (200, Pace.EVERY_STEP)]
)
def test_no_more_is_skipped_than_the_time_demands(seconds, pace):
    end = Rushed(MB, steps=50, skipped=10_000, seconds=5, skipped_epochs_s=45)
    rows = [SimpleNamespace(median_s=0.01)] * 2
    assert ends._slowest_pace(rows, [end, end], seconds) == pace


def test_a_buffer_may_take_the_place_of_a_larger_leak():
    assert held(old=Outlook([LEAK], 20, 0), timed=(400, 600)).outcome == "passed"
    assert held(old=Outlook([LEAK], 20, 0), timed=(400, 800)).outcome == "over_memory"


@pytest.mark.parametrize("side", [0, 1])
def test_an_end_that_was_not_reached_leaves_the_gate_in_doubt(side):
    reached = [Rushed(400 * MB, "it took too long" * (each == side)) for each in range(2)]
    run = held(reached=reached)
    assert run.outcome == "unchecked"
    assert f"side{side}.py was not reached: it took too long." in run.meta["not_weighed"]


def test_running_out_of_memory_on_the_way_fails_the_gate():
    run = held(reached=[Rushed(400 * MB), Rushed(0, ends.OUT_OF_MEMORY)])
    assert (run.outcome, run.meta["runs_out"]) == ("over_memory", "side1.py")


def test_new_code_that_never_ran_leaves_the_gate_in_doubt():
    adds = STEADY._replace(not_added_to={"kept": "new.py:9"})
    assert held(new=adds).outcome == "unchecked"
    assert held(old=adds, new=adds).outcome == "passed"
    missed = USUAL._replace(branches={"code": "new.py:7"})
    assert "new.py:7 never ran" in held(reached=[USUAL, missed]).meta["not_weighed"]
    assert held(reached=[missed, missed]).outcome == "passed"


LOOP = """
import time
import torch
from torch.utils.data import DataLoader

SIZE = {size}
began, losses, verbose = time.time(), [], False
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), {lr})


def evaluate():
    return torch.ones(SIZE << 18).sum()


for epoch in range(500):
    for number, x in enumerate(DataLoader(torch.ones(1000, 2))):
        model(x).sum().backward()
        optimizer.step()
        {step}
    {end}
{last}
"""


def rushed(seconds=60, pace=Pace.FINISHING, **parts):
    plain = {"size": 300, "lr": 0.1, "step": "", "end": "", "last": ""}
    Path("loop.py").write_text(LOOP.format(**plain | parts))
    target = Target("loop.py", str(Path("loop.py").resolve()), argv=())
    planned = PlannedCase(0, Case("loop.py", "step"), target, MethodSpec("script", "script"))
    with zygote() as parent, scratch_folder() as scratch:
        request = RushToEnd(planned, scratch / "rush", seconds, pace)
        return ask_once(parent, Sampling(), "loop.py", request)


@pytest.mark.parametrize(
    "parts",
    [
        {"last": "evaluate()"},
        {"end": "if epoch % 70 == 69: evaluate()"},
        {"end": "if epoch in (123, 321): evaluate()"},
        {"end": "if epoch > 400: evaluate()"},
        {"step": "if (epoch * 1000 + number + 1) % 77_777 == 0: evaluate()"},
    ],
)
def test_a_rush_comes_to_what_a_script_does_late(parts):
    end = rushed(**parts)
    assert (end.shortfall, end.all_steps) == ("", 500_000)
    assert end.steps < 1000
    assert end.nbytes - rushed(**parts, size=1).nbytes == pytest.approx(300 * MB, rel=0.05)


@pytest.mark.parametrize(
    ("end", "true_mb"),
    [
        ("if epoch % 5 == 0: losses.append(torch.ones(1 << 18))", 100),
        ("if epoch >= 50: began = torch.ones(epoch - 49, 1 << 16)", 112),
        ("if epoch == 2: began = torch.ones(1 << 22)", 0),
    ],
)
def test_a_rush_bounds_what_the_skipped_epochs_may_keep(end, true_mb):
    kept = rushed(end=end).kept
    assert true_mb <= kept.in_skipped / MB <= 6 * true_mb


def test_a_rush_knows_that_it_may_have_skipped_an_early_exit():
    assert rushed(end="if losses: break").may_end_sooner
    assert not rushed().may_end_sooner


def test_a_rush_says_why_it_fell_short():
    assert rushed(seconds=0).shortfall.startswith("it took too long")
    assert "loop.py:23, which uses" in rushed(last="import os\nos.system('true')").shortfall
    failed = rushed(step="losses = {*losses, number}", end="assert len(losses) == 1000")
    assert (failed.shortfall, failed.needs_every_step) == ("it failed: AssertionError", True)


def test_a_branch_that_never_ran_counts_where_it_uses_what_was_changed():
    end = "if time.time() - began > 3600: evaluate()\n    if verbose: model.cpu()"
    old = rushed(end=end).branches
    assert missed_branch(old, rushed(end=end, size=900).branches) == "loop.py:21"
    by_the_loss = rushed(end="losses.append(1)\n    if losses[-1] < 0: evaluate() + 1").branches
    assert missed_branch(old, by_the_loss) == "loop.py:22"
    assert not missed_branch(old, rushed(end=end, lr=0.2).branches)
