"""Each answer is computed: the same code must be able to say either thing."""

import pytest

from gradclock.report import units
from gradclock.report.answers import answer
from gradclock.report.view import View
from gradclock.results.outcomes import Verdict
from gradclock.results.records import PHASES
from support import made_up_run


def said(cases, study="", noise=0.0, **meta):
    return answer(View([made_up_run(cases, study=study, noise=noise, **meta)]))


@pytest.mark.parametrize(
    ("cost", "noise", "opening"),
    [(0.8, 0, "Yes"), (1.2, 0, "Nearly"), (5, 0, "No,"), (1, 0.3, "No clear difference")],
)
def test_per_sample(cost, noise, opening):
    cases = [
        (50, {"quantity": "per_sample", "method": "loop"}),
        (cost, {"quantity": "per_sample", "method": "vmap"}),
    ]
    assert said([*cases, (1, {"role": "yardstick"})], "per_sample", noise).text.startswith(opening)


@pytest.mark.parametrize(
    ("loaded", "sliced", "noise", "opening"),
    [
        (10, 1.5, 0, "Mostly the loader"),
        (14, 4, 0, "Mostly the loader"),  # it adds 10 of the 13, though the smaller factor
        (10, 9, 0, "Mostly the fixed cost"),
        (10, 5.5, 0.3, "Neither"),
        (0.9, 0.8, 0, "It is not"),
        (1.01, 1, 0.3, "No clear difference"),
    ],
)
def test_batching(loaded, sliced, noise, opening):
    epoch = {"quantity": "epoch", "samples_per_call": 1000}
    cases = [
        (
            {"total": loaded, "data": loaded - sliced, "forward": sliced},
            epoch | {"method": "dataloader", "batch_size": 10},
        ),
        (sliced, epoch | {"method": "resident", "batch_size": 10}),
        (1, epoch | {"method": "resident", "batch_size": 1000}),
    ]
    text = said(cases, "batching", noise).text
    assert text.startswith(opening)
    assert "100 updates against 1" in text


@pytest.mark.parametrize(
    ("extra", "words"), [(5, "under 10% from batch 100."), (500, "not surely under 10%")]
)
def test_autograd_overhead(extra, words):
    cases = [
        (1 + size + more, {"method": method, "batch_size": size})
        for size in (1, 100, 1000)
        for method, more in (("manual", 0), ("autograd", extra))
    ]
    result = said(cases, "autograd_overhead")
    assert words in result.text
    assert result.metrics["cpu_fixed_overhead_s"] == pytest.approx(extra)


@pytest.mark.parametrize(
    ("compiled", "words"), [(0.001, "after about 10,000 calls"), (0.003, "does not pay off")]
)
def test_input_gradient(compiled, words):
    cases = [
        (0.004, {}),
        (0.002, {"method": "autograd"}),
        (compiled, {"method": "autograd_compiled", "first_call_s": 10.01}),
    ]
    assert words in said(cases, "input_gradient").text


@pytest.mark.parametrize(
    ("unwaited", "words"),
    [(0.1, "wrongly reads backward"), (1, "much the same"), (1.5, "not clearly misled")],
)
def test_phases(unwaited, words):
    def step(size):
        times = dict.fromkeys(PHASES, 1.0) | {
            "total": 9,
            "backward": size,
            "unwaited_backward": unwaited * size,
        }
        return times, {
            "quantity": "step",
            "method": "dataloader",
            "batch_size": size,
            "device": "cuda",
        }

    text = said([step(32), step(64), step(96)], "phases").text
    assert "lengthens backward by 1.00 s" in text
    assert "Flat: data, transfer, forward, optimizer." in text
    assert words in text


@pytest.mark.parametrize(
    ("permuted", "words"),
    [(1.2, "little or nothing"), (1.5, "does not double"), (70, "more than doubles")],
)
def test_layout(permuted, words):
    times = {("cpu", "contiguous"): 10, ("cuda", "contiguous"): 1, ("cuda", "permuted"): permuted}
    cases = [
        (t, {"workload": "pointnet", "device": d, "layout": layout})
        for (d, layout), t in times.items()
    ]
    text = said(cases, "layout").text
    assert words in text
    assert ("slower than the healthy model on the CPU" in text) == (permuted > 10)


def test_the_recommendation():
    result = said(
        [
            (0.004, {}),
            (0.002, {"method": "autograd"}),
            (None, {"method": "mine", "status": "wrong"}),
        ]
    )
    assert result.text == (
        "For the gradient of model on cpu at batch 1, use autograd.\n"
        "- It is 2.00× faster than backward (95% interval 2.00 to 2.00).\n"
        "- A call takes 2.00 ms and 1.00 kB, in train mode.\n"
        "- Wrong, and so not timed: mine."
    )
    assert "torch.autograd.grad(loss," in result.code


def test_each_winner_gets_its_own_lines():
    larger = {"batch_size": 8, "group": 1}
    cases = [
        (1, {}),
        (2, {"method": "autograd"}),
        (2, larger),
        (1, larger | {"method": "autograd"}),
    ]
    first, second = said(cases).code.split("\n\n")
    assert first.startswith("# For the gradient of model on cpu at batch 1\n")
    assert second.startswith("# For the gradient of model on cpu at batch 8\n")
    assert "loss.backward()" in first and "torch.autograd.grad(loss," in second


def test_a_sure_gain_is_not_lost_behind_a_larger_and_unclear_one():
    run = made_up_run([(1, {}), (0.5, {"method": "func"}), (0.2, {"method": "autograd"})])
    run.rows[2].verdict = Verdict.UNCLEAR
    assert "use func" in answer(View([run])).text


def test_neither_an_unclear_lead_nor_the_yardstick_nor_a_large_error_wins():
    assert "keep backward" in said([(1, {}), (0.99, {"method": "func"})], noise=0.2).text
    assert (
        "keep backward"
        in said(
            [(1, {}), (2, {"method": "func"}), (0.2, {"precision": "bf16", "rel_error": 0.4})]
        ).text
    )
    cases = [(9, {"method": "loop", "quantity": "per_sample"}), (1, {"role": "yardstick"})]
    assert "only loop ran" in said(cases).text


def test_a_slowdown_that_passes_names_the_limit():
    cases = [(1, {}), (1.04, {"method": "func"})]
    run = made_up_run(cases, kind="compare", imports={}, max_slowdown=0.05)
    assert "only if surely slower by more than 5%" in answer(View([run])).text


def test_an_unclear_comparison_states_what_it_could_not_rule_out():
    run = made_up_run(
        [(1, {}), (1, {"method": "func"})], noise=0.2, kind="compare", imports={}, max_slowdown=0.05
    )
    assert (
        f"up to {run.rows[1].ratio_high - 1:.1%} could not be ruled out" in answer(View([run])).text
    )


def test_units():
    assert [units.seconds(s) for s in (0.00099996, 1.5e-5, 1234.0)] == [
        "1.00 ms",
        "15.0 µs",
        "1,230 s",
    ]
    assert [units.size(n) for n in (0, 138_000_000, None)] == ["0 B", "138 MB", ""]


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        ((9, 2, 0.5), "from 4 inputs and 64 outputs"),
        ((9, 0.5, 0.2), "from 16 inputs"),
        ((9, 3, 2), "does not clearly win"),
    ],
)
def test_second_order(forward, expected):
    cases = [
        (3, {"quantity": "hvp", "method": "double_backward"}),
        (2, {"quantity": "hvp", "method": "forward_over_reverse"}),
        (1.5, {"quantity": "hvp", "method": "repeated", "role": "yardstick"}),
        (1, {"role": "yardstick"}),
        (4, {"workload": "poisson"}),
        (1, {"workload": "poisson", "method": "autograd_compiled"}),
    ]
    for shape, seconds in zip(("64 to 4", "16 to 16", "4 to 64"), forward, strict=True):
        axes = {"workload": "field", "quantity": "jacobian", "args": f'{{"shape": "{shape}"}}'}
        cases += [(1, axes | {"method": "jacrev"}), (seconds, axes | {"method": "jacfwd"})]
    found = said(cases, "second_order")
    assert expected in found.text
    assert found.metrics["cpu_model_hvp_in_gradients"] == pytest.approx(2)
    assert found.metrics["cpu_compiling_speedup"] == pytest.approx(4)
