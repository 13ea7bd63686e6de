"""What is said of a loop's memory. No time plays a part."""

import runpy
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import gradclock
from gradclock.profiler.charges import Site
from gradclock.profiler.memory import courses, findings, unkept
from gradclock.profiler.memory.summary import Summary
from gradclock.profiler.memory.watch import MemoryWatch
from gradclock.profiler.observer import Observer
from gradclock.profiler.stepper import Stepper
from gradclock.report.memory import points
from gradclock.runner.loops.steps import Steps

MB = 2**20
SCRIPT = """\
import collections, functools, itertools, random
import numpy as np
import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
optimizer = torch.optim.Adam(model.parameters())
x = torch.randn(256, 64)
{setup}
for step in itertools.count():
    out = model(x)
    loss = out.square().mean()
{body}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
BATCH = 256 * 64 * 4


@pytest.fixture(autouse=True)
def _small_sizes_matter(monkeypatch):
    monkeypatch.setattr(findings, "LEAST_BYTES", MB // 2)
    monkeypatch.setattr(courses, "HORIZON", 1000)


@pytest.fixture(autouse=True)
def _other_tests_are_not_the_scripts_code(monkeypatch):
    for name in [name for name in sys.modules if name.rpartition(".")[2].startswith("test_")]:
        monkeypatch.delitem(sys.modules, name)


def memory_of(body="", setup="", later_steps=64):
    """With the lines that have a comment, by that."""
    text = SCRIPT.format(setup=textwrap.dedent(setup), body=textwrap.indent(body, "    "))
    (path := Path(f"loop{hash(text) % 10**9}.py").absolute()).write_text(text)
    observer = Observer(steps := Steps(), Site(str(path), 1, ""), is_disposable=True)
    steps.run(lambda: runpy.run_path(str(path), run_name="__main__"))
    with observer.watching():
        for _ in range(3):
            steps.advance()
        observer.describe()
        observer.track_memory()
        for _ in range(later_steps):
            steps.advance()
            observer.memory.look()
        observer.memory.unkept_rate = unkept.rate_in_every_step(observer.memory)
        memory = Summary(observer.memory, observer.evidence).memory()
        steps.loop.throw()
    marked = {line.rpartition("  # ")[2]: n for n, line in enumerate(text.splitlines(), 1)}
    return memory, marked


def test_the_peak_is_told_by_role_and_by_line():
    setup = "big, table = nn.Linear(512, 512, bias=False), np.ones(2**20)  # built"
    setup += "\noptimizer.add_param_group({'params': big.parameters()})"
    body = "loss = loss + big(torch.ones(4096, 512)).tanh_().sum()  # forward"
    memory, line = memory_of(body, setup, 0)
    wanted = {"weights": 1, "optimizer": 2, "data": 8, "activations": 16, "other": 8}
    assert {role: round(size / MB) for role, size in memory["roles"].items()} == wanted | {
        "gradients": 0
    }
    assert sum(memory["roles"].values()) == memory["peak_bytes"] < memory["process_bytes"]
    first, *others = memory["lines"]
    assert (first.line, first.bytes // MB, first.saved_bytes // MB) == (line["forward"], 24, 16)
    assert (others[0].keeper, others[0].bytes) == ("table", 8 * MB)
    assert (memory["peak_phase"], memory["growth_bytes"]) == ("backward", 0)
    assert max(map(sum, zip(*memory["step"].values(), strict=True))) == memory["peak_bytes"]


HISTORY = """
class History:
    def __init__(self):
        self.seen = {"outputs": []}

    def add(self, value):
        self.seen["outputs"].append(value)  # keeps

history = History()
"""
CYCLE = "kept = itertools.cycle(x + i for i in range(10**6))  # keeps"
HOOK = """
def remember(module, given, made):
    module.seen.append(made.detach())  # keeps

model[1].seen = []
model[1].register_forward_hook(remember)
"""


@pytest.mark.parametrize(
    ("body", "setup", "cause", "keeper", "rate"),
    [
        ("next(kept)", CYCLE, "kept_batches", "kept", BATCH),
        ("kept.append(out.detach())  # keeps", "kept = []", "leak", "kept", BATCH),
        ("kept.append(out.detach().numpy())  # keeps", "kept = []", "leak", "kept", BATCH),
        ("kept += [np.ones(BATCH // 8)]  # keeps", "kept = []", "leak", "kept", BATCH),
        ("kept.extend(out[:32].tolist())  # keeps", "kept = []", "leak", "kept", BATCH + 2000),
        ("history.add(out.detach())", HISTORY, "leak", "history.seen['outputs']", BATCH),
        ("", HOOK, "leak", "model[1].seen", BATCH),
        ("kept = torch.cat([kept, out.detach()])  # keeps", "kept = x", "leak", "kept", BATCH),
        ("kept.append(out.detach()[0])  # keeps", "kept = []", "kept_view", "kept", BATCH),
        ("total += out.exp().mean()  # keeps", "total = 0", "kept_graph", "total", BATCH + 5000),
        ("kept[step] = out.exp().sum()  # keeps", "kept = {}", "kept_graph", "kept", BATCH + 5000),
        (
            "kept.append(out.detach())  # keeps\nif step % 30 == 0:\n    kept = []",
            "kept = []",
            "accumulation",
            "kept",
            BATCH,
        ),
    ],
)
def test_what_grows_is_named_with_what_keeps_it(body, setup, cause, keeper, rate):
    memory, line = memory_of(body.replace("BATCH", str(BATCH)), setup)
    [first, *_], [grower] = memory["findings"], memory["growing"]
    assert (first.cause, first.line, grower.keeper) == (cause, line["keeps"], keeper)
    assert memory["growth_bytes"] == pytest.approx(rate, rel=0.08)


def test_keepers_that_one_line_fills_are_one_finding():
    body = "for name in kept:\n    kept[name].append(out.detach() * 2)"
    memory, _ = memory_of(body, "kept = {'a': [], 'b': []}")
    [finding] = memory["findings"]
    assert finding.bytes == pytest.approx(2 * BATCH * courses.HORIZON, rel=0.08)


def test_the_line_that_makes_what_grows_is_named_too():
    body = "a = np.ones(10**4)  # array\nb = out.detach() * 2  # tensor\nA.append(a); B.append(b)"
    memory, line = memory_of(body, "A, B = [], []")
    assert {g.keeper: g.line for g in memory["growing"]} == {
        "A": line["array"],
        "B": line["tensor"],
    }
    assert memory["peak_bytes"] > 40 * (80_000 + BATCH)


TRIM = "kept = []\ndef trim(items):\n    del items[:-1000]"
RING = "if len(kept) < SIZE:\n    kept.append(None)\nkept[step % SIZE] = out.detach()"


@pytest.mark.parametrize(
    ("body", "setup", "fate", "items"),
    [
        ("kept.append(out.detach())", "kept = collections.deque(maxlen=1000)", "bounded", 1000),
        ("kept(step)", "kept = functools.lru_cache(1000)(lambda _: x.clone())", "bounded", 1000),
        (RING, "kept, SIZE = [], 16", "bounded", 16),
        (RING, "kept, SIZE = [], 1000", "unknown", 0),
        ("kept.append(out.detach())\nkept = kept[-1000:]", "kept = []", "unknown", 0),
        ("kept += [out.detach()]\nkept *= step % 1000 > 0", "kept = []", "unknown", 0),
        ("kept[step % 1000] = out.detach()", "kept = {}", "unknown", 0),
        ("kept.append(out.detach())\ntrim(kept)", TRIM, "unknown", 0),
        ("f(step % 1000)", "f = functools.cache(lambda i: x + i)", "unknown", 0),
    ],
)
def test_a_buffer_is_no_leak(body, setup, fate, items):
    memory, _ = memory_of(body, setup)
    [grower] = memory["growing"]
    assert (memory["findings"], grower.fate) == ([], fate)
    assert not items or grower.bytes == pytest.approx(items * BATCH, rel=0.1)


@pytest.mark.parametrize(
    ("body", "setup"),
    [
        ("", ""),
        ("losses.append(loss.item())", "losses = []"),
        ("losses.append(loss.detach())", "losses = []"),
        ("pad = torch.ones(random.randrange(1, 10**5))\npad.sum().item()", "random.seed(0)"),
        ("rows.append(table[step])", "table, rows = torch.ones(10**4, 500), []"),
        ("random.shuffle(items)", "items = [np.ones(i % 999) for i in range(3000)]"),
        ("best = [w.detach().clone() for w in model.parameters()]", ""),
    ],
)
def test_a_healthy_loop_is_spared(body, setup):
    memory, _ = memory_of(body, setup)
    assert (memory["findings"], memory["growth_bytes"] < 1000) == ([], True)


WIDE = "wide = torch.randn(16384, 64)"
DEEP = "deep = nn.Sequential(*[nn.Sequential(model[0], nn.Tanh()) for _ in range(8)])"


@pytest.mark.parametrize(
    ("body", "setup", "cause", "freed", "mended"),
    [
        (
            "deep(wide).mean().item()  # here",
            f"{WIDE}\n{DEEP}",
            "saved_without_backward",
            28,
            "with torch.no_grad():\n    deep(wide[:999]).mean().item()",
        ),
        (
            "a = wide.repeat(2, 1)  # here\na.sum().item()\nloss = loss + deep(wide[:4096]).sum()",
            f"{WIDE}\n{DEEP}",
            "kept_too_long",
            8,
            "wide.repeat(2, 1).sum().item()\nloss = loss + deep(wide[:4096]).sum()",
        ),
        (
            "loss = loss + (wide @ x[:64].T)[-1].sum()  # here",
            WIDE,
            "oversized",
            3.7,
            "loss = loss + (wide[-1] @ x[:64].T).sum()",
        ),
        (
            "loss = loss + (out[:, None] - x).square().sum()  # here",
            "",
            "large_intermediate",
            56,
            "loss = loss + torch.cdist(out[:64], x).sum()",
        ),
        ("store.copy()[:5].sum()  # here", "store = np.ones(2**20)", "large_intermediate", 7, ""),
    ],
)
def test_a_finding_says_what_mending_frees(body, setup, cause, freed, mended):
    memory, line = memory_of(body, setup, 0)
    first = memory["findings"][0]
    assert (first.cause, first.line) == (cause, line["here"])
    assert first.bytes / MB == pytest.approx(freed, rel=0.15)
    assert cause not in {each.cause for each in memory_of(mended, setup, 0)[0]["findings"]}


@pytest.mark.parametrize("reads", ["a.numpy().sum()", "view.sum()", "a.sum().item()"])
def test_what_is_read_later_is_not_kept_too_long(reads):
    body = f"a = wide + 1\nview = a.numpy() if {'view' in reads} else 0\n"
    memory, _ = memory_of(f"{body}torch.ones(2**20).sum().item()\n{reads}\ndel a, view", WIDE, 0)
    assert not {"kept_too_long", "oversized"} & {each.cause for each in memory["findings"]}


@pytest.mark.parametrize(
    ("setup", "body", "cause"),
    [
        ("big = torch.randn(2**20)", "", "kept_too_long"),
        ("big = torch.randn(2**20)\nrows = big.split(9999)", "rows[0].sum()", None),
        ("big = torch.randn(2**20)\nlater = [lambda: big]", "later", None),
        ("big = [np.ones(2**16)[:9] for _ in range(8)]", "big", "kept_view"),
        ("big = [np.ones(2**16)[:9].copy() for _ in range(8)]", "big", None),
        ("big = torch.randint(256, [2**20]).float()", "big", "wide_type"),
        ("big = torch.randint(999, [2**20]).float()", "big", None),
        ("big = np.array(['a'] * 999 + ['a' * 999])", "big", "wide_type"),
    ],
)
def test_what_a_variable_holds_for_nothing(setup, body, cause):
    found = memory_of(body, setup, 0)[0]["findings"]
    assert [(each.cause, each.line) for each in found] == [(cause, 9)] * bool(cause)


def test_what_a_rare_branch_reads_is_not_unread():
    body = "a = wide + 1\na[0].sum()\ntorch.ones(2**20).sum()\nif step > 999:\n    print(a)"
    causes = {each.cause for each in memory_of(body, WIDE, 0)[0]["findings"]}
    assert not {"kept_too_long", "oversized"} & causes


def test_a_function_that_has_returned_holds_nothing():
    def step():
        out = model(torch.ones(2**18, 1))
        out.sum().backward()
        optimizer.step()

    model = torch.nn.Linear(1, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with gradclock.observe() as seen:
        for _ in range(10):
            step()
    assert seen.memory["roles"]["activations"] // MB == 9


def test_a_functions_variable_that_each_step_replaces_is_no_growth():
    def train():
        while True:
            batch = torch.ones(BATCH // 4)
            (weight * batch[0]).backward()

    weight, steps = torch.ones((), requires_grad=True), Steps()
    steps.run(train)
    with steps.watching():
        steps.advance()
        (watch := MemoryWatch(Stepper(steps, Site("", 0, "")))).census()
        assert unkept.rate_in_every_step(watch) == 0
        steps.loop.throw()


@pytest.mark.parametrize(
    "body", ["ctypes.CDLL(None).malloc(BATCH)", "torch.hub.kept.append(x + 1)"]
)
def test_growth_that_no_variable_keeps_has_a_rate_and_blames_no_line(body, monkeypatch):
    monkeypatch.setattr(torch.hub, "kept", [], raising=False)
    memory, _ = memory_of(body, f"import ctypes\nBATCH = {BATCH}", 8)
    [grower] = memory["growing"]
    assert (grower.fate, grower.file, memory["findings"]) == ("unknown", "", [])
    assert memory["growth_bytes"] == pytest.approx(BATCH, rel=0.1)
    assert points(memory)[1].startswith("Memory that none of your variables keeps grows by")
