"""Limits on memory: the largest batch, a script's peak, and running out."""

import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import gradclock
from gradclock.cli import main
from gradclock.methods.catalogue import MethodSpec
from gradclock.profiler import length
from gradclock.profiler.memory import forecast
from gradclock.profiler.upcoming import Upcoming
from gradclock.results.axes import Case
from gradclock.runner.cases import PlannedCase, Sampling, Target
from gradclock.runner.jobs import largest
from gradclock.runner.jobs.largest import next_size
from gradclock.runner.loops import limits
from gradclock.runner.loops.steps import Steps
from gradclock.runner.workers.processes import Worker, zygote
from gradclock.runner.workers.requests import BeginLoop, FollowGrowth

MB = 2**20
BRIEF = {"seconds": 0.01, "workers": 5}
SCRIPT = """\
import sys, time

import torch
from torch import nn
from torch.utils.data import DataLoader

import simulated.backend

size, device, kept = int(sys.argv[1]), sys.argv[2], []
model = nn.Linear(2, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for epoch in range(3):
    model.train()
    for x in DataLoader(torch.ones(200_000, 2), size):
        spare = torch.empty(len(x) << 16, device=device)  # a quarter of a megabyte a sample
        optimizer.zero_grad()
        model(x.to(device)).sum().backward()
        optimizer.step()
        spare = time.sleep(0.02)
        IN_A_STEP
    model.eval()
    AT_THE_END
"""
VALIDATES = "torch.empty(size << 17, device=device)"
ARGV = "{batch_size} {device}"


def script(name="loop.py", in_a_step="pass", at_the_end="pass"):
    Path(name).write_text(SCRIPT.replace("IN_A_STEP", in_a_step).replace("AT_THE_END", at_the_end))
    return name


@pytest.mark.parametrize("validating", [0, 1500])
@pytest.mark.parametrize("shows_excess", [False, True])
@pytest.mark.parametrize(
    "peak_of",
    [
        lambda size: 400 + 3.1 * size,
        lambda size: 400 + 0.2 * size,
        lambda size: 400 + 150 * size,
        lambda size: max(900, 400 + 2 * size),  # as where the optimizer's step sets a small one's
    ],
)
def test_a_search_takes_few_tries(peak_of, shows_excess, validating):
    tried, limit = [], 2000
    while size := next_size(tried, limit):
        fits = peak_of(size) <= limit
        tried.append({"batch_size": size, "fits": fits, "peak_bytes": peak_of(size)})
        tried[-1]["first_bytes"] = tried[-1]["peak_bytes"]
        tried[-1]["peak_bytes"] = max(tried[-1]["peak_bytes"], validating) * (fits or shows_excess)
    found = max(each["batch_size"] for each in tried if each["fits"])
    assert peak_of(found) <= limit < peak_of(math.ceil(1.1 * found))
    assert len(tried) <= 6 + (peak_of(8) == peak_of(64) and not shows_excess)


def test_the_largest_batch_leaves_room_for_validation(simulated_gpu):
    more = {"device": "sim", "argv": ARGV, "memory": "100MiB"}
    result = gradclock.run(script(at_the_end=VALIDATES), batch_size="max", **more, **BRIEF)
    [found], [row] = result.largest, result.cases.itertuples()
    assert 200 / 1.1 <= found["batch_size"] == row.batch_size < 200
    assert (len(found["tried"]) <= 6, found["has_epoch_ends"]) == (True, True)
    assert row.peak_bytes == pytest.approx(row.batch_size * MB / 2, rel=0.01)
    assert result.answer.startswith(f"The largest batch that fits loop.py is {row.batch_size}.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": 8}, "memory=8 cannot be used. Write a size with its unit"),
        ({"memory": "8 lots"}, "as in 8GB"),
        ({"memory": "1GB", "argv": "{batch_size} sim"}, "memory= cannot be applied to sim"),
        ({"memory": "1MB", "argv": ARGV, "device": "sim"}, "does not fit with a batch of 1"),
    ],
)
def test_a_limit_that_cannot_be_used_gets_one_message(simulated_gpu, settings, message):
    name = script(in_a_step="torch.empty(10**6, device=device)")
    with pytest.raises(gradclock.BadInput, match=message):
        gradclock.run(name, batch_size="max", **settings, **BRIEF)


def test_the_largest_batch_allows_for_a_validation_in_every_tenth_epoch(simulated_gpu):
    rare = "epoch % 10 < 9 or torch.empty(size << 18, device=device)"
    path = Path(script(at_the_end=rare))
    path.write_text(path.read_text().replace("range(3)", "range(1000)"))
    settings = {"argv": ARGV, "device": "sim", "memory": "100MiB", "seconds": 0.05, "workers": 5}
    result = gradclock.run(str(path), batch_size="max", **settings)
    assert 65 < result.largest[0]["batch_size"] < 100  # without the validation, 200 would fit
    assert "It ran for 20 short epochs" in result.answer


def test_max_memory_is_a_gate_that_sees_an_epochs_end(simulated_gpu, capsys):
    sides = script("old.py"), script("new.py", at_the_end=VALIDATES)
    words = "seconds=0.01", "workers=5", "budget=30", "tracking=off", "report=off", "out=out"
    assert main(["compare", *sides, *words, "max_memory=10%", "--", "40", "sim"]) == 1
    said = " ".join(capsys.readouterr().out.split())
    assert "its peak of memory grows by more than 10%" in said
    assert "peaks at 21.0 MB against 10.5 MB: 2.0× more" in said


def test_max_memory_is_a_gate_that_sees_every_tenth_epochs_end(simulated_gpu):
    rare = "kept.append(1); len(kept) % 10 or torch.empty(1 << 23, device=device)"
    sides = script("old.py"), script("new.py", at_the_end=rare)
    for path in map(Path, sides):
        path.write_text(path.read_text().replace("range(3)", "range(1000)"))
    settings = BRIEF | {"seconds": 0.2}
    result = gradclock.compare(*sides, argv="40 sim", max_memory="10%", budget=15, **settings)
    assert result.answer.startswith("Failed")
    assert result.cases.peak_bytes[1] > 32 * MB


GROWING = {
    "in_a_step": "kept.append(torch.empty(1000, device=device))",
    "at_the_end": "kept.append(torch.empty(1 << 22, device=device))",
}


def test_max_memory_is_a_gate_that_sees_a_slow_leak(simulated_gpu):
    sides = script("old.py"), script("new.py", in_a_step=GROWING["in_a_step"])
    result = gradclock.compare(*sides, argv="40 sim", max_memory="10%", budget=30, **BRIEF)
    assert "new.py grows by 4.0 kB a step" in result.answer
    assert "old.py grows" not in result.answer
    assert result.answer.startswith("Failed: it trains alike as far as it was compared, but `kept`")


KEEPS = """
import collections, ctypes
import torch
from torch.utils.data import DataLoader, Dataset

malloc, kept = ctypes.CDLL(None).malloc, {kept}


class Rows(Dataset):
    def __len__(self):
        return {rows}

    def __getitem__(self, index):
        {fetch}
        return torch.ones(2)


model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for epoch in range(10**6):
    for x in DataLoader(Rows(), 1, num_workers={workers}):
        model(x).sum().backward()
        optimizer.step()
        {step}
    {end}
"""
A_MEGABYTE = "kept.append(torch.ones(250_000))"


@pytest.mark.parametrize(
    ("parts", "keeper", "adds", "is_sure"),
    [
        ({}, None, 0, True),
        ({"end": A_MEGABYTE}, "`kept`", 10**4 / 500 * 1e6, True),
        ({"end": A_MEGABYTE, "rows": 15}, "`kept`", 10**4 / 15 * 1e6, True),
        ({"end": A_MEGABYTE, "kept": "collections.deque(maxlen=9)"}, "`kept`", 9e6, True),
        ({"end": A_MEGABYTE, "kept": "collections.deque(maxlen=2)"}, "`kept`", 1e6, True),
        ({"step": "kept.append(torch.ones(25_000))", "end": "kept.clear()"}, "`kept`", 5e7, True),
        ({"step": "kept.append([i / 2 for i in range(99)])"}, "`kept`", 10**4 * 3300, True),
        (
            {"step": "kept[epoch].fill_(1); epoch += 1", "kept": "torch.empty(99, 10**6)"},
            "`kept`",
            38e7,
            True,
        ),
        ({"step": "if epoch < 5: kept.append(torch.ones(2500))"}, "`kept`", 1e8, False),
        (
            {"step": "if epoch == 0: kept.append(torch.ones(2500))", "rows": 5000},
            "`kept`",
            1e8,
            False,
        ),
        ({"step": "malloc(50_000)"}, forecast.NO_VARIABLE, 10**4 * 5e4, False),
        (
            {"fetch": "kept.append(b'a' * 10**6)", "workers": 1},
            "the memory of the loader's workers",
            5e8,
            False,
        ),
    ],
)
def test_what_a_loop_will_add_to_its_peak(parts, keeper, adds, is_sure):
    found = [g for g in outlook_of(parts).growing if g.adds(10**4) > 500_000]
    expected = [(keeper, pytest.approx(adds, rel=0.25), is_sure)] * bool(keeper)
    assert [(each.keeper, each.adds(10**4), each.is_sure) for each in found] == expected


@pytest.mark.parametrize(
    ("parts", "is_named"),
    [
        ({"step": "if epoch >= 20: kept.append(x)"}, True),
        ({"end": "if epoch % 50 == 49: kept[epoch] = x", "kept": "{}"}, True),
        ({"step": "if epoch >= 20: kept.append(x.sum().item())"}, False),
        ({"end": "if epoch % 2: kept.append((epoch, 1))"}, False),
        ({"step": "if epoch >= 20: kept.append(x)", "end": "kept.clear()"}, False),
    ],
)
def test_a_line_that_keeps_things_and_has_not_run_is_named(parts, is_named):
    assert list(outlook_of(parts).not_added_to) == ["kept"] * is_named


def outlook_of(parts):
    plain = {"kept": "[]", "rows": 500, "workers": 0, "fetch": "", "step": "", "end": ""}
    Path("keeps.py").write_text(KEEPS.format(**plain | parts))
    target = Target("keeps.py", str(Path("keeps.py").resolve()), argv=())
    planned = PlannedCase(0, Case("keeps.py", "step"), target, MethodSpec("script", "script"))
    with zygote() as parent, Worker(parent, Sampling()) as worker:
        worker.ask(BeginLoop(planned, Path("sandbox").resolve()))
        return worker.ask(FollowGrowth(0))


@pytest.mark.parametrize(
    ("loops", "count", "lives"),
    [
        ("for e in range(1, n + 1):\n for i, x in enumerate(DataLoader(range(60), 2)):", 210, {}),
        ("for i in range(n * 10):\n for j in range(3):", 210, {}),
        ("for i in range(n * 10):\n if i % 2:", 35, {}),
        ("for fold in range(3):\n kept = []\n for j in range(50):", 150, {"kept": 50}),
        ("for i in range(10**3):\n if i > n * n: break\n else:", 0, {}),
        ("while True:\n for i in range(50):", 0, {}),
        ("for epochs in [9, 99]:\n for i in range(epochs):", 0, {}),
        ("for stage in range(1, 4):\n for i in range(9 * stage):", 0, {}),
        ("for i in list(map(abs, range(50))):\n if True:", 0, {}),
    ],
)
def test_a_scripts_length_is_read_from_its_loops(loops, count, lives):
    head = "import torch\nfrom torch.utils.data import DataLoader\n"
    head += "n, x = 7, torch.ones(1, requires_grad=True)\nweight = x\n"
    Path("long.py").write_text(f"{head}{loops}\n  weight.sum().backward()\n")
    steps = Steps()
    steps.run(lambda: runpy.run_path(str(Path("long.py").resolve())))
    with steps.watching():
        for _ in range(5):
            steps.advance()
        assert length.length_of(steps, Upcoming(steps.loop.gr_frame)) == (count, lives)


def test_a_leak_runs_out_at_the_limit_that_was_given(simulated_gpu, monkeypatch):
    monkeypatch.setattr("gradclock.profiler.explain.savings", lambda *_: [])
    name = script(in_a_step="kept.append(torch.empty(1 << 16, device=device))")
    result = gradclock.explain(name, argv="8 {device}", device="sim", memory="1GiB", seconds=0.05)
    assert result.memory["growing"][0]["runs_out_at"] == pytest.approx(4096, rel=0.1)


@pytest.mark.parametrize(
    ("place", "growth"), [("in_a_step", 4000), ("at_the_end", 16 * MB / 50), ("", 0)]
)
def test_growth_is_seen_on_the_host(place, growth, simulated_gpu, monkeypatch):
    monkeypatch.setattr(largest, "_MOST_TRIES", 1)
    text = Path(script(**{k: v for k, v in GROWING.items() if k == place})).read_text()
    Path("loop.py").write_text(text.replace("range(3)", "range(9)").replace("200_000", "400"))
    result = gradclock.run(
        "loop.py", batch_size="max", argv="{batch_size} cpu", memory="2GB", **BRIEF
    )
    assert result.largest[0]["growth_bytes"] == pytest.approx(growth, rel=0.05, abs=1500)
    assert ("a long run may fit at no size" in result.answer) == (place == "at_the_end")


LEAKS = "kept.append(torch.empty(1 << 19, device=device))"
KEEPS_GRAPHS = "[model(torch.ones(1 << 20, 2, device=device)).exp().sum() for _ in range(99)]"


@pytest.mark.parametrize(
    ("changes", "size", "step", "line", "cause"),
    [
        ({}, 800, 0, 15, "large_intermediate"),
        ({"in_a_step": LEAKS}, 8, 49, 20, "leak"),
        ({"at_the_end": KEEPS_GRAPHS}, 8, None, 22, "saved_without_backward"),
        (
            {"at_the_end": f"kept += {KEEPS_GRAPHS.replace('99', '6')}"},
            8,
            None,
            22,
            "saved_without_backward",
        ),
    ],
)
def test_a_script_that_runs_out_is_explained_up_to_there(
    simulated_gpu, changes, size, step, line, cause
):
    name = script(**changes)
    more = {"device": "sim", "memory": "100MiB", "out": "out", "tracking": False}
    result = gradclock.explain(name, argv=f"{size} {{device}}", seconds=0.05, **more)
    memory = json.loads(Path("out/findings.json").read_text())["memory"]
    assert (memory["findings"][0]["cause"], memory["findings"][0]["line"]) == (cause, line)
    assert (memory["peak_at"], memory["device"]) == (f"loop.py:{15 if step else line}", "sim")
    assert (
        memory["peak_bytes"] <= 100 * MB < memory["peak_bytes"] + memory["ran_out"]["asked_bytes"]
    )
    assert result.answer.startswith(
        "It ran out of memory " + ("at an" if step is None else "in step")
    )
    assert step in (None, memory["ran_out"]["step"])
    assert cause in (page := Path("out/report.html").read_text())
    assert cause != "leak" or "<code>kept</code> grows by" in page


def test_on_the_host_a_limit_fails_the_script_and_not_the_machine(simulated_gpu):
    result = gradclock.explain(script(), argv="40000 cpu", memory="2GB", seconds=0.05)
    assert result.memory["ran_out"]["asked_bytes"] == 10_000 * MB


@pytest.mark.parametrize(
    ("message", "nbytes"),
    [
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has 7.79 GiB", 20 * MB),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.", 4096),
        ("Unable to allocate 1.50 GiB for an array with shape (9,)", 1536 * MB),
        ("", 0),
    ],
)
def test_the_bytes_that_were_asked_for(message, nbytes):
    assert limits.asked_bytes(MemoryError(message)) == nbytes


DEEP = """
import sys
import torch
from torch import nn
import simulated.backend

model = nn.Sequential(nn.Linear(8, 8), *[nn.Tanh() for _ in range(15)]).to("sim")
optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(int(sys.argv[1]), 8, device="sim")
for _ in range(10**5):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""


def test_where_memory_binds_the_ways_to_save_it_are_measured(simulated_gpu):
    Path("deep.py").write_text(DEEP)
    more = {"argv": ARGV, "device": "sim", "batch_size": 4096, "memory": "1GB", "budget": 30}
    found = gradclock.explain("deep.py", **more, **BRIEF).memory["savings"]
    left = {each["name"]: each["peak_bytes"] / each["before_bytes"] for each in found}
    assert left == pytest.approx({"checkpointing": 0.5, "bf16": 0.55, "accumulation": 0.5}, abs=0.1)
    assert 1.1 < found[0]["time"][0] < 2


def test_a_peak_before_the_loop_is_named(simulated_gpu):
    loads = "len([b'a' * n for n in [10**6] * 500])"
    text = Path(script()).read_text().replace("\nmodel =", f"\n{loads}\nmodel =")
    Path("loop.py").write_text(text.replace("range(3)", "range(1)").replace("200_000", "200"))
    result = gradclock.explain("loop.py", argv="4 cpu", seconds=0.05)
    [spike], outside = result.memory["findings"], result.memory["outside"]
    assert outside["process_bytes"] > 500e6 and "Outside them, the process peaks" in result.answer
    assert (spike.cause, spike.line, spike.bytes > 250 * MB) == ("spike", 10, True)


def test_a_peak_that_a_loop_builds_up_is_named_where_it_is_kept(simulated_gpu):
    loads = "for _ in range(50):\n    time.sleep(0.01)\n    kept.append(b'a' * 10**7)\nkept.clear()"
    text = Path(script()).read_text().replace("\nmodel =", f"\n{loads}\nmodel =")
    Path("loop.py").write_text(text.replace("range(3)", "range(1)").replace("200_000", "200"))
    [spike] = gradclock.explain("loop.py", argv="4 cpu", seconds=0.05).memory["findings"]
    assert (spike.cause, spike.line) == ("spike", 12)


def test_a_workers_peak_is_no_less_than_the_scripts_own(simulated_gpu):
    text = Path(script()).read_text().replace("range(3)", "range(1)").replace("200_000", "200")
    Path("loop.py").write_text(text + "print(open('/proc/self/status').read())")
    alone = subprocess.check_output([sys.executable, "loop.py", "4", "cpu"], text=True)
    nbytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", alone)[1])
    [peak] = gradclock.run("loop.py", argv="4 cpu", **BRIEF).cases.peak_bytes
    assert nbytes <= peak < 1.3 * nbytes


COPIES = """
import torch
from torch.utils.data import DataLoader, Dataset


class Cached(Dataset):
    cache = {}

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        self.cache[index % SIZE] = b"a" * 2**20
        return torch.ones(2)


model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for x, _ in zip(DataLoader(Cached(), 2, num_workers=1), range(250)):
    model(x).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("size", "found"), [(10**6, [("worker_growth", 19)]), (8, [])])
def test_a_loaders_workers_that_grow_are_named(size, found):
    Path("cached.py").write_text(COPIES.replace("SIZE", str(size)))
    findings = gradclock.explain("cached.py", seconds=0.1).memory["findings"]
    assert [(each.cause, each.line) for each in findings] == found


def test_a_factory_has_a_largest_batch_too(simulated_gpu):
    Path("wide.py").write_text(
        "import torch\n"
        "def build(batch_size):\n"
        "    model = torch.nn.Sequential(torch.nn.Linear(2, 1 << 14), torch.nn.Tanh())\n"
        "    return model, torch.ones(batch_size, 2), None, lambda out, _: out.sum()\n"
    )
    result = gradclock.run(
        "wide.py:build", batch_size="max", device="sim", memory="20MiB", method="backward", **BRIEF
    )
    [found], [row] = result.largest, result.cases.itertuples()
    assert (row.status, row.batch_size) == ("ok", found["batch_size"])
    assert 20 * MB / 1.15 < row.peak_bytes <= 20 * MB
