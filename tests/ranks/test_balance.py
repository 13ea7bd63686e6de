"""Who is blamed, on made-up ranks."""

import random
import tracemalloc

import pytest

from gradclock.profiler.ranks.balance import Meeting, Part, RankView, balance

LOAD, FORWARD, BACKWARD, SAVE = (Part(("train.py", line)) for line in (3, 4, 5, 9))
USUAL = {LOAD: 0.01, FORWARD: 0.03, BACKWARD: 0.06}
EXCHANGE_S = 0.02


def world(each, work=None, on_device=False):
    """From each rank's own times. All wait for the slowest, and then exchange."""
    totals = [sum(s for part, s in parts.items() if not part.is_rare) for parts in each]
    views = []
    for rank, (parts, own_s) in enumerate(zip(each, totals, strict=True)):
        meeting = Meeting("gradients", BACKWARD.line, max(totals) - own_s + EXCHANGE_S)
        steps = dict.fromkeys(range(20), own_s), {step: [meeting] for step in range(20)}
        views.append(RankView(rank, parts, work[rank] if work else USUAL, *steps, on_device))
    return views


def scaled(factor):
    return {part: factor * seconds for part, seconds in USUAL.items()}


def test_waiting_is_told_from_exchanging():
    found = balance(world([USUAL, USUAL | {LOAD: 0.06}, USUAL]))
    assert [(lag.rank, lag.parts) for lag in found.lags] == [(1, [LOAD])]
    assert [each["waiting_s"] for each in found.costs] == pytest.approx([0.05, 0, 0.05])
    assert [each["exchange_s"] for each in found.costs] == pytest.approx([EXCHANGE_S] * 3)


@pytest.mark.parametrize(
    ("others", "is_blamed"),
    [({7: 0.1, 8: 0.1}, True), ({7: 0.5, 8: 0.1}, False), ({8: 0.1}, False)],
    ids=["alone", "all_are_slow_then", "the_other_did_not_look"],
)
def test_work_that_one_rank_does_now_and_then(others, is_blamed):
    rare = SAVE._replace(is_rare=True)
    first, second = world([USUAL | {rare: 0.04}, USUAL])
    first = first._replace(traced_s={7: 0.5, 8: 0.1}, rare_s={rare: {7: 0.4}})
    lags = balance([first, second._replace(traced_s=others)]).lags
    assert [(lag.rank, lag.parts) for lag in lags] == [(0, [rare])] * is_blamed


@pytest.mark.parametrize(
    ("factor", "work", "on_device", "is_blamed"),
    [(1.6, 1, False, False), (1.6, 1.6, False, True), (1.6, 1, True, True), (3, 1, False, True)],
)
def test_a_rank_that_is_slow_all_over(factor, work, on_device, is_blamed):
    lags = balance(world([USUAL, scaled(factor)], [USUAL, scaled(work)], on_device)).lags
    assert [(lag.rank, lag.is_everywhere) for lag in lags] == [(1, work == 1)] * is_blamed


def test_noise_and_work_that_evens_out_blame_nobody():
    draw = random.Random(0)
    for _ in range(200):
        ranks = [scaled(draw.uniform(1, 1.6)) for _ in range(draw.choice([2, 3, 8]))]
        noisy = [{part: s * draw.uniform(0.9, 1.1) for part, s in parts.items()} for parts in ranks]
        assert not balance(world(noisy)).lags
    assert not balance(world([USUAL | {LOAD: 0.06}, USUAL | {SAVE: 0.05}])).lags


def test_its_memory_grows_no_faster_than_the_ranks():
    peaks = {}
    for count in (32, 256):
        tracemalloc.start()
        found = balance(world([USUAL | {LOAD: 0.06 if r == 17 else 0.01} for r in range(count)]))
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert ([lag.rank for lag in found.lags], len(found.costs)) == ([17], count)
    assert peaks[256] < 9 * peaks[32]
