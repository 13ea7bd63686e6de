"""A new quantity is one file and its methods. A new device is one file."""

from pathlib import Path

import pytest

import gradclock
from gradclock.cli import main
from support import QUICK, QUICK_WORDS, TINY_MODEL, table

POWER = """\
from dataclasses import dataclass

import torch

from gradclock.quantities import Quantity


@dataclass(frozen=True)
class Power(Quantity):
    exponent: int = 2
    baseline, yardstick = "raised", "gradient"

    def reference(self, problem, inputs, targets):
        for gradients in super().reference(problem, inputs, targets):
            yield {name: g**self.exponent for name, g in gradients.items()}


def raised(problem, exponent=None):
    weights, exponent = list(problem.trainable().values()), exponent or problem.goal.exponent
    return lambda *data: [g**exponent for g in torch.autograd.grad(problem.loss(*data), weights)]
"""
TOY = """\
from gradclock.devices.cpu import Cpu


class Toy(Cpu):
    queues_work = True

    def describe(self):
        return {"name": "Toy", "memory_bytes": 1}, "toy"

    def wait(self, what="wait"):
        with open("toy.log", "a") as log:
            print(what, file=log)

    def release(self):
        self.wait("release")
"""
METHOD = "target: conf/quantities/power.py:raised\nquantities: [power]\n"


@pytest.fixture(autouse=True)
def project():
    for name, text in {
        "m.py": TINY_MODEL,
        "conf/gradclock.yaml": "tracking: false",
        "conf/quantities/power.py": POWER,
        "conf/devices/toy.py": TOY,
        "conf/method/raised.yaml": METHOD,
        "conf/method/squared.yaml": METHOD + "options: {exponent: 2}",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(("setting", "squared"), [([], "ok"), (["exponent=3"], "wrong")])
def test_a_toy_quantity_runs_on_a_toy_device(setting, squared, capsys):
    words = "run m.py:build quantity=power device=toy out=out"
    assert main([*words.split(), *setting, *QUICK_WORDS]) == 0
    assert [(r["quantity"], r["method"], r["status"]) for r in table("out/cases.csv")] == [
        ("power", "raised", "ok"),
        ("power", "squared", squared),
        ("gradient", "backward", "ok"),
    ]
    assert "For the power of m.py:build on toy" in Path("out/report.html").read_text()
    assert "gradclock.power" not in capsys.readouterr().out
    log = Path("toy.log").read_text().split()
    assert (log.count("wait") > 2 * len(table("out/samples.csv")), "release" in log) == (
        True,
        False,
    )


def test_workers_that_share_a_device_hand_its_memory_back_between_turns():
    result = gradclock.compare("m.py:build", "m.py:build", quantity="power", device="toy", **QUICK)
    assert "Only the batch's gradient was compared, not power." in result.answer
    assert Path("toy.log").read_text().count("release") > sum(result.samples.phase == "total")


def test_a_sweep_answers_for_each_value_of_a_setting():
    assert (
        main(["run", "-m", "m.py:build", "quantity=power", "exponent=2,3", "out=o", *QUICK_WORDS])
        == 0
    )
    two, three = gradclock.load("o").answer.split("\n\n")
    assert ("exponent=2" in two, "Wrong" in two) == (True, False)
    assert "only raised ran correctly" in three and "exponent=3" in three


def test_explain_follows_a_new_quantitys_baseline():
    assert "A call of raised takes" in gradclock.explain("m.py:build", quantity="power").answer


@pytest.mark.parametrize("row", ["{n: g.relu() for n, g in gs.items()}", "gs['0.bias'].max()"])
def test_the_shipped_methods_serve_a_quantity_that_keeps_less_of_each_gradient(row):
    Path("conf/quantities/less.py").write_text(
        "from gradclock.quantities.per_sample import BySample\n"
        f"class Less(BySample):\n    def of_sample(self, gs):\n        return {row}\n"
    )
    for base in ("loop", "vmap", "layerwise"):
        Path(f"conf/method/my_{base}.yaml").write_text(f"base: {base}\nquantities: [less]")
    assert list(gradclock.run("m.py:build", quantity="less", **QUICK).cases.reason) == [""] * 4


def test_a_broken_file_stops_only_the_runs_that_ask_for_it():
    Path("conf/quantities/power.py").write_text("class (")
    Path("conf/devices/toy.py").write_text(TOY + "    def count(self):\n        return 1 / 0")
    cases = gradclock.run("m.py:build", method="backward", device=["cpu", "toy"], **QUICK).cases
    assert list(cases.status) == ["ok", "skipped"]
    assert "toy.py failed (ZeroDivisionError" in cases.reason[1]


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (POWER, "quantity=gradient exponent=3", "exponent= has no effect on quantity=gradient"),
        (POWER, "exponet=3", "Did you mean exponent?"),
        (POWER, "exponent=2.5", "takes one int"),
        (POWER, "exponent=[2,3]", "For several, write -m exponent=a,b."),
        (POWER.replace("exponent", "seed"), "", "a field seed, which is a setting of ours"),
        ("class (", "", "power.py. SyntaxError"),
        ("", "", "defines no subclass of gradclock.quantities.Quantity"),
    ],
    ids=["no effect", "a typo", "a fraction", "a list", "a clash", "broken", "empty"],
)
def test_a_mistake_gets_one_message(text, words, message, capsys):
    Path("conf/quantities/power.py").write_text(text)
    assert main(["run", "m.py:build", "quantity=power", *words.split()]) == 2
    assert message in capsys.readouterr().err
