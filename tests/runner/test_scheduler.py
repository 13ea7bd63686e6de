"""Turn-taking, against a fake worker with a fake clock."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradclock
from gradclock.results.outcomes import Status
from gradclock.results.records import WORKS_AHEAD, Sample
from gradclock.results.stats import summarise
from gradclock.runner.cases import Comparison, Sampling, Target
from gradclock.runner.scheduler import beats, blocks, pool, repeats, steps
from gradclock.runner.scheduler.calls import CallTurns
from gradclock.runner.scheduler.queue import CaseQueue
from gradclock.runner.scheduler.same_steps import SameStepTurns
from gradclock.runner.scheduler.steps import StepTurns
from gradclock.runner.workers.requests import Begun, Failure
from support import entry


def measure(
    monkeypatch,
    seconds,
    fails=lambda *_: None,
    room=99,
    threads=1,
    held_up=lambda: 1,
    extra=None,
    note="",
    method="mine",
):
    class FakeWorker:
        pid = -1

        def __init__(self, *_):
            self.seated = []

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def ask(self, request, extra_s):
            seat, action = request.slot.key, type(request).__name__.lower()
            if failure := fails(seat, action):
                raise failure
            if action == "prepare":
                self.seated.append(seat)
                if len(self.seated) > room:
                    raise Failure(Status.OUT_OF_MEMORY, "full", True)
            time = seconds[seat[0]]
            if action == "calibrate":
                return time * held_up()
            if action == "series":
                return [time + extra(seat[0], i) for i in range(request.blocks)]
            row = replace(request.slot.planned.row(), note=note)
            return {"prepare": row, "turn": {"total": time}}.get(action)

    monkeypatch.setattr(pool, "Worker", FakeWorker)
    monkeypatch.setattr(pool.WorkerPool, "_parent_for", lambda *_: None)
    case = entry("small_mlp", method if extra else "backward", threads=threads)
    case = replace(case, target=Target("theirs", "model.py", "build")) if extra else case
    entries = tuple(replace(case, id=i) for i in range(len(seconds)))
    comparison = Comparison(0, entries)
    turns = CallTurns(CaseQueue(comparison), Sampling(0.5, 5))
    measured = repeats.Scheduler(None, turns, lambda *_: None).run()
    measured.warnings += summarise(measured.rows, measured.samples)
    return measured


def test_cases_and_a_control_take_shuffled_turns_in_five_workers(monkeypatch):
    samples = measure(monkeypatch, [0.001, 0.001, 0.1]).samples
    assert {sample.worker for sample in samples} == set(range(5))
    rounds = {}
    for s in samples:
        rounds.setdefault((s.worker, s.round), []).append((s.case, s.role))
    assert Counter(max(rounds.values(), key=len)) == dict.fromkeys(
        [(0, "case"), (0, "control"), (1, "case"), (2, "case")], 1
    )
    assert len({tuple(order) for order in rounds.values() if len(order) == 3}) > 3
    assert sum(s.case == 2 for s in samples) == 5 * 3


@pytest.mark.parametrize("call_s", [0.0001, 0.002, 0.005, 0.025])
def test_the_timed_blocks_fill_the_sampling_time_even_if_calibrations_are_held_up(
    monkeypatch, call_s
):
    delays = iter([1])
    samples = measure(monkeypatch, [call_s], held_up=lambda: next(delays, 5)).samples
    assert sum(s.calls * s.seconds for s in samples if s.role == "case") == pytest.approx(0.5)


def test_a_late_failure_costs_only_its_case_and_leaves_it_no_time(monkeypatch):
    turns = Counter()

    def fails(seat, action):
        turns[seat, action] += 1
        return (
            seat == (1, "case") and turns[seat, action] == 40 and Failure("crashed", "gone", True)
        )

    measured = measure(monkeypatch, [0.001, 0.001, 0.002], fails)
    assert [(row.status, row.median_s) for row in measured.rows] == [
        ("ok", 0.001),
        ("crashed", None),
        ("ok", 0.002),
    ]
    assert len({sample.worker for sample in measured.samples}) == 5


def test_a_death_in_anothers_turn_is_charged_to_the_case_that_dies_alone(monkeypatch):
    armed = []

    def fails(seat, action):
        if action == "prepare" and seat[0] == 1:
            armed.append(True)
        if action == "turn" and armed:
            armed.clear()
            return Failure("crashed", "gone", True)

    for _ in range(5):  # the order of turns is random
        rows = measure(monkeypatch, [0.001] * 4, fails).rows
        assert [row.status for row in rows] == ["ok", "crashed", "ok", "ok"]


def test_the_next_case_is_the_baseline_when_the_first_fails(monkeypatch):
    measured = measure(
        monkeypatch,
        [1, 0.001, 0.002],
        lambda seat, _: seat[0] == 0 and Failure("unsupported", "no"),
    )
    assert [row.verdict for row in measured.rows] == ["", "baseline", "slower"]
    assert {sample.case for sample in measured.samples if sample.role == "control"} == {1}


def test_a_comparison_too_large_for_memory_is_split_each_part_with_its_baseline(monkeypatch):
    measured = measure(monkeypatch, [0.001, 0.002, 0.003, 0.004, 0.005], room=3)
    assert [row.ratio for row in measured.rows] == pytest.approx([1, 2, 3, 4, 5])
    for worker in {sample.worker for sample in measured.samples}:
        seats = {(s.case, s.role) for s in measured.samples if s.worker == worker}
        assert len(seats) == 3
        assert {(0, "case"), (0, "control")} < seats


def test_more_threads_than_cores_is_a_warning(monkeypatch):
    assert "fight for cores" in measure(monkeypatch, [0.001], threads=999).warnings[0]
    assert not measure(monkeypatch, [0.001]).warnings


@pytest.mark.parametrize("period", [2, 3, 10, 50])
def test_a_cost_paid_every_few_calls_counts_in_full(monkeypatch, period):
    def extra(case, call):
        return 0.006 * period * (case == 1 and call % period == 1)

    measured = measure(monkeypatch, [0.003, 0.002], extra=extra)
    assert [row.median_s for row in measured.rows] == pytest.approx([0.003, 0.008], rel=0.01)
    assert measured.rows[1].verdict == "slower"
    assert "every few calls" in measured.warnings[0]


def test_a_loader_that_works_ahead_is_timed_in_a_row(monkeypatch):
    """A turn finds its batch waiting; steps in a row do not."""
    measured = measure(monkeypatch, [0.001] * 2, extra=lambda case, _: 0.004, note=WORKS_AHEAD)
    assert [row.median_s for row in measured.rows] == pytest.approx([0.005] * 2)


def test_a_disturbance_in_some_workers_is_not_a_periodic_cost(monkeypatch):
    disturbances = iter([1] * 3)
    measured = measure(
        monkeypatch,
        [0.003, 0.002],
        extra=lambda case, call: case * (call == 5) and next(disturbances, 0),
    )
    assert measured.rows[1].median_s == 0.002
    assert {sample.phase for sample in measured.samples} == {"total"}
    assert not measured.warnings


def test_a_machine_whose_speed_wavers_shows_no_periodic_cost(monkeypatch):
    r = random.Random(0)
    measured = measure(monkeypatch, [0.002] * 8, extra=lambda *_: r.uniform(0, 0.002))
    assert not measured.warnings


def test_low_peaks_count_if_they_come_at_a_steady_beat(monkeypatch):
    r = random.Random(0)
    measured = measure(
        monkeypatch, [0.002], extra=lambda _, call: 0.0015 * (call % 3 == 0) + r.uniform(0, 0.0004)
    )
    assert measured.rows[0].median_s == pytest.approx(0.0027, rel=0.02)


@pytest.mark.parametrize(("spike", "screened"), [(0, {0}), (0.05, {0, 1})])
def test_a_model_that_is_even_is_screened_under_one_of_our_methods(monkeypatch, spike, screened):
    seen = set()

    def extra(case, block):
        seen.add(case)
        return spike * (block % 5 == 0)

    measure(monkeypatch, [0.003, 0.002], extra=extra, method="backward")
    assert seen == screened


def test_calls_too_long_for_a_series_say_so(monkeypatch):
    rows = measure(monkeypatch, [0.003, 2.0], extra=lambda *_: 0).rows
    assert ["too long" in row.note for row in rows] == [False, True]


def test_a_baseline_that_fails_late_is_replaced_with_a_control_in_every_worker(monkeypatch):
    prepared = Counter()

    def fails(seat, action):
        prepared[seat] += action == "prepare"
        return seat == (0, "control") and prepared[seat] == 5 and Failure("timeout", "slow", True)

    measured = measure(monkeypatch, [0.001, 0.001, 0.002], fails)
    assert [row.verdict for row in measured.rows] == ["", "baseline", "slower"]
    assert len({s.worker for s in measured.samples if s.role == "control"}) == 5


def test_without_room_for_a_control_there_is_no_verdict(monkeypatch):
    measured = measure(monkeypatch, [0.001, 0.002], room=2)
    assert (measured.rows[1].ratio, measured.rows[1].verdict) == (pytest.approx(2), "unclear")
    assert "no verdict is given" in measured.warnings[-1]


@pytest.mark.parametrize(
    ("extras", "steps", "is_exact"),
    [
        ({}, 0, True),
        ({2: 0.03}, 2, True),
        ({10: 0.2}, 10, True),
        ({55: 0.2}, 55, True),
        ({30: 0.3, 45: 0.5}, 90, True),
        ({250: 3}, None, False),
    ],
)
def test_whole_rounds_are_found_among_noise_or_else_the_error_is_known(extras, steps, is_exact):
    def first(count):
        times = [0.01 + sum(s for n, s in extras.items() if i % n == n - 1) for i in range(count)]
        times[8] += 0.03
        return times

    rhythm = beats.scout(first(300), lambda times: first(2 * len(times)), 0.5, Sampling(0.5))
    assert steps in (rhythm.round, None)
    assert (rhythm.doubt(rhythm.round or 40) < 0.011) == is_exact


@pytest.mark.parametrize(("restart_s", "steps"), [(0, 0), (0.3, 8)])
def test_a_loaders_bursts_and_the_noise_in_slow_steps_make_no_long_round(restart_s, steps):
    noise = np.random.default_rng(0).uniform(0.9, 1.1, 200)
    first_of_two = np.random.default_rng(1).integers(2, size=100).repeat(2)
    bursts = 0.005 + 0.05 * (np.arange(200) % 2 == first_of_two)
    times = list(noise * (bursts + restart_s * (np.arange(200) % 8 == 0)))
    assert beats.scout(times, lambda times: times, 0.5, Sampling(0.5), workers=2).round == steps


def test_a_factorys_calls_are_timed_in_whole_rounds(monkeypatch):
    """Both cost the same in the long run."""
    beat, fetched = {0: 1, 1: 25}, itertools.count()

    def extra(case, _):
        return 0.03 * beat[case] * (next(fetched) % beat[case] == 0)

    rows = measure(monkeypatch, [0.02, 0.02], extra=extra).rows
    assert (rows[1].median_s, rows[1].verdict) == (pytest.approx(0.05), "same")


def test_a_cost_too_rare_to_time_widens_the_interval(monkeypatch):
    """It comes early in each series, and then in every 900th call."""
    measured = measure(monkeypatch, [0.02, 0.02], extra=lambda c, i: c * 2 * (i % 900 == 5))
    assert measured.rows[1].ratio_low < 1 + 2 / 900 / 0.02 < measured.rows[1].ratio_high
    assert "Its interval allows for that" in " ".join(measured.warnings)


def test_on_a_device_each_block_has_whole_epochs():
    assert blocks.queued_blocks_for(0.01, 1.0, [15], 1.5) == [45, 45]
    assert blocks.queued_blocks_for(0.01, 1.0, [80], 1.5) == [80, 80]
    assert blocks.queued_blocks_for(2.0, 1.0, [80], 1.5) == [2, 2]


def test_what_a_loaders_workers_have_ready_is_used_up_before_each_block():
    """One that waits for a disk goes on while its process is stopped."""
    turns = steps.StepTurns(None, Sampling(0.05))
    turns.begun[0] = Begun("cpu", 1, 32, 1, 0, workers=4, ahead=32, first_s=0)
    turns._plan_blocks([Sample(0, 0, "sustained", 0, -1, 32, 0.02)])
    assert (turns._is_queued(0), turns.blocks[0], turns._lead_in(0)) == (True, [16, 16], 32)


@pytest.mark.parametrize(("steps", "beat"), [(50, 50), (1200, 0)])
def test_a_quick_cases_round_is_kept_only_if_the_slow_one_has_time_for_it(steps, beat):
    turns = SameStepTurns(None, Sampling())
    turns.likeness = {}
    turns.rhythms = {
        0: beats.Rhythm(np.full(9, 0.03), 0),
        1: beats.Rhythm(np.full(9, 0.002), steps),
    }
    assert turns._beat(0) == beat


@pytest.mark.parametrize(
    ("all_steps", "beat", "rounds"), [(32, 8, {8}), (999, 11, {8, 32, 11, 88, 352})]
)
def test_no_round_is_planned_that_the_script_is_too_short_for(all_steps, beat, rounds):
    turns = SameStepTurns(None, Sampling())
    turns.likeness, turns.periods = {1: {"all_steps": all_steps}}, {0: [8, 32]}
    turns.rhythms = {0: beats.Rhythm(np.full(22, 0.002), 11)}
    assert (turns._beat(0), set(turns._rounds(0))) == (beat, rounds)


@pytest.mark.parametrize("objects", [0, 20_000])
def test_a_script_that_makes_many_objects_pays_for_full_collections(objects, monkeypatch):
    Path("makes.py").write_text(
        "import torch\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "while True:\n"
        f"    rows = [[] for _ in range({objects})]\n"
        "    weight.sum().backward()\n"
    )
    added, plain = [], StepTurns._with_collections

    def noting(turns, copies, samples):
        after = plain(turns, copies, samples)
        added.append(after[0].seconds - samples[0].seconds)
        return after

    monkeypatch.setattr(StepTurns, "_with_collections", noting)
    gradclock.run("makes.py", seconds=0.01, workers=5)
    assert {seconds > 0 for seconds in added} == {bool(objects)}
