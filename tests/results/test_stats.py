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
