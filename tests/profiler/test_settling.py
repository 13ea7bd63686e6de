"""From suspects to findings."""

import pytest

from gradclock.profiler.charges import Charge, Proof, Site, Suspect, settle
from gradclock.report.findings import summarise
from gradclock.results.findings import Finding

HERE, THERE = Site("m.py", 1, ""), Site("m.py", 2, "")


def suspect(cause, kind, site, share, speedup=None, needs_proof=False):
    finding = Finding(cause=cause, kind=kind, share=share, confirmed_speedup=speedup)
    finding.update(site._asdict())
    charges = [Charge(site, kind, share)] * (cause == kind)
    return Suspect(
        finding, frozenset([site]), charges, Proof.ALWAYS if needs_proof else Proof.NEVER
    )


def test_a_detector_replaces_the_measure_of_the_same_time_and_the_larger_stake_is_first():
    suspects = [
        suspect("select_in_loop", "zeros", HERE, 0.25),
        suspect("zeros", "zeros", HERE, 0.3),
        suspect("inflated", "inflated", THERE, 0.5),
    ]
    findings, kinds = settle(suspects, [Charge(THERE, "floor", 0.2)])
    assert [finding.cause for finding in findings] == ["inflated", "select_in_loop"]
    assert kinds == pytest.approx({"inflated": 0.5, "zeros": 0.3, "floor": 0.2})


@pytest.mark.parametrize(("speedup", "cause"), [(None, "slow_kernel"), (4, "float64")])
def test_a_setting_explains_a_slow_kernel_only_once_its_trial_is_faster(speedup, cause):
    suspects = [
        suspect("float64", "setting", HERE, 0.75, speedup, needs_proof=True),
        suspect("slow_kernel", "slow_kernel", HERE, 0.8),
    ]
    assert [finding.cause for finding in settle(suspects, [])[0]] == [cause]


@pytest.mark.parametrize(
    ("near", "words"), [(0.9, "Nothing stands out.\n- 90%"), (0.3, "is unknown")]
)
def test_nothing_stands_out_only_near_the_floor(near, words):
    explanation = {"findings": [], "lines": [], "phases": {}, "on_gpu": False, "call_s": 1}
    explanation |= {"near_floor": near, "kinds": {"floor": 0.3, "unexplained": 0.7}}
    assert words in summarise(explanation).text
