import math
import random

import pytest

from gradclock.results.records import Sample
from gradclock.results.stats import Timings, summarise
from support import made_up_run


def judged(ratios, control=1.0, speeds=None):
    """A case whose ratio in each worker is given."""
    rows = made_up_run([(1, {}), (1, {"method": "func"})]).rows
    samples = [
        Sample(0, case, "total", worker, turn, 1, speed * factor, role)
        for worker, ratio in enumerate(ratios)
        for turn, speed in enumerate(speeds or [1.0])
        for case, factor, role in ((0, 1, "case"), (0, control, "control"), (1, ratio, "case"))
    ]
    return rows[1], summarise(rows, samples)


def test_the_interval_is_students_over_the_workers_log_ratios():
    row, _ = judged([math.exp(x) for x in (0.1, 0.2, 0.3, 0.4, 0.5)])
    half = 2.776445 * math.sqrt(0.025 / 5)
    assert (row.ratio_low, row.ratio, row.ratio_high) == pytest.approx(
        [math.exp(0.3 + d) for d in (-half, 0, half)]
    )


@pytest.mark.parametrize(
    ("ratios", "control", "verdict"),
    [
        ([1.02, 1.021, 1.019, 1.02, 1.02], 1, "same"),
        ([1.1, 1.11, 1.09, 1.1, 1.1], 1, "slower"),
        ([0.5, 0.51, 0.49, 0.5, 0.5], 1, "faster"),
        ([1.02, 1.05, 1.08, 1.11, 1.14], 1, "unclear"),  # outside the 95% interval, inside the 99%
        ([1.1, 1.11, 1.09, 1.1, 1.1], 1.12, "unclear"),
        ([1.0, 1.001, 0.999, 1.0, 1.0], 1.12, "unclear"),
        ([2.0, 2.01, 1.99, 2.0, 2.0], 1.12, "slower"),
    ],
)
def test_verdicts(ratios, control, verdict):
    row, warnings = judged(ratios, control)
    assert row.verdict == verdict
    assert bool(warnings) == (control != 1)


def test_pairing_cancels_a_drift_and_the_drift_is_reported():
    row, warnings = judged([1.1] * 5, speeds=[1, 1, 2, 2, 3, 3])
    assert row.ratio == pytest.approx(1.1)
    assert "drifted to 3.00×" in warnings[0]


def fast_and_slow(noise):
    """Three slow cases play only the three rounds in which the machine runs at half its speed."""
    run, generator = made_up_run([(1, {"method": name}) for name in "abcde"]), random.Random(0)
    samples = [
        Sample(
            0, case, "total", worker, turn, 1, speed * generator.lognormvariate(0, noise), "case"
        )
        for worker in range(5)
        for case, seconds in enumerate((50, 40, 30, 2, 1))
        for turn in range(3 if seconds > 2 else 40)
        for speed in [seconds * (2 if turn < 3 else 1)]
    ]
    return run.rows, samples


def test_slow_cases_that_meet_a_slow_spell_keep_their_ratio_to_a_fast_one():
    rows, samples = fast_and_slow(noise=1e-6)
    found = [Timings(rows, samples).ratio(row, rows[-1]).value for row in rows[:-1]]
    assert found == pytest.approx([50, 40, 30, 2], rel=1e-4)


@pytest.mark.parametrize("joint", [True, False])
def test_the_ratio_of_two_cases_is_that_of_their_ratios_unless_stored_pair_by_pair(joint):
    rows, samples = fast_and_slow(noise=0.1)
    (first, *_, fourth, fifth), ratio = rows, Timings(rows, samples, joint).ratio
    quotient = ratio(fourth, first).value / ratio(fifth, first).value
    assert (ratio(fourth, fifth).value == pytest.approx(quotient)) == joint


def test_identical_work_is_rarely_called_different():
    generator = random.Random(0)
    rows = [judged([math.exp(generator.gauss(0, 0.1)) for _ in range(5)])[0] for _ in range(400)]
    assert sum(row.verdict in ("faster", "slower") for row in rows) <= 8
    assert 368 <= sum(row.ratio_low <= 1 <= row.ratio_high for row in rows) <= 392


def test_times_from_different_workers_are_unpaired():
    run = made_up_run([(1, {}), (2, {"batch_size": 2})])
    apart = [s._replace(worker=s.worker + 100 * s.case) for s in run.samples]
    assert Timings(run.rows, run.samples).ratio(*run.rows).paired
    ratio = Timings(run.rows, apart).ratio(*run.rows)
    assert not ratio.paired
    assert (ratio.low, ratio.high) == pytest.approx((0.5, 0.5), rel=0.01)


def test_a_line_splits_the_fixed_cost_from_the_cost_per_sample():
    run = made_up_run([(5 + 0.1 * size, {"batch_size": size}) for size in (1, 10, 1000)])
    fixed, slope = Timings(run.rows, run.samples).line(run.rows)
    assert (fixed.value, slope.value) == pytest.approx((5, 0.1), rel=0.01)


@pytest.mark.parametrize(("true", "fails"), [(1.0, False), (1.045, False), (1.2, True)])
def test_a_regression_must_surely_exceed_the_limit(true, fails):
    run = made_up_run([(1, {}), (true, {"method": "func"})], noise=0.01)
    assert Timings(run.rows, run.samples).ratio(run.rows[1], run.rows[0]).exceeds(1.05) == fails


def test_without_a_control_there_is_no_verdict_and_the_gate_still_shuts():
    run = made_up_run([(1, {}), (2, {"method": "func"})])
    timings = Timings(run.rows, [s for s in run.samples if s.role == "case"])
    ratio = timings.ratio(run.rows[1], run.rows[0])
    assert (ratio.verdict, ratio.exceeds(1.05), ratio.exceeds(3)) == ("unclear", True, False)
