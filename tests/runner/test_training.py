"""The check that two scripts train alike, on one edit of each kind. `make mutations` has more."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from mutations import mutants

import gradclock
from gradclock.results import likeness
from gradclock.runner.jobs import loops
from gradclock.runner.scheduler.repeats import Scheduler
from gradclock.runner.training import lockstep, state
from gradclock.runner.training.messages import Pace
from gradclock.runner.training.seeds import Seeds

MUTANTS = {mutant.name: mutant for mutant in mutants()}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(Scheduler, "_one_part", lambda *_: [])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(original, edited):
    Path("old.py").write_text(original)
    Path("new.py").write_text(edited)
    gradclock.compare("old.py", "new.py", out="out", tracking=False, report=False)
    return json.loads(Path("out/run.json").read_text())["check"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("diffusion: detached behind the zero layer", "in step 2, `model.enter.bias` gets no"),
        ("diffusion: average's decay", "the change in `average."),
        slow("diffusion: scheduler dropped", "the last_epoch of `scheduler` (Cosine"),
        ("by_hand: momentum", "in step 3, the change in `weights["),
        ("by_hand: penalty off by 2%", "in step 1, the gradient of `weights[0]`"),
        (
            "classifier: scheduler dropped",
            "1 epoch (not counting what was skipped), the last_epoch of `scheduler`",
        ),
        (
            "classifier: left in eval mode",
            "1 epoch (not counting what was skipped), it has no dropout",
        ),
        ("classifier: running statistics", "the change in `model.norm.running_mean`"),
        ("classifier: dropout rate", "it has dropout at rate 0.2 "),
        ("classifier: not shuffled", "its loader gives another batch"),
        ("language: decay on the wrong group", "the weight_decay of `model.tokens.weight` is 0,"),
        slow("language: checkpoint with new masks", "in step 1, the gradient of `model.blocks["),
        ("policy: twice the updates", "in step 9"),
        (
            "recommender: no clamp at the epoch's end",
            "1 epoch (not counting what was skipped), the change in `items.weight`",
        ),
        ("physics: second stage's rate", "the lr of `net[0].weight` is 1, and not 0.5"),
        slow(
            "counting: rate lowered later", "the lr of `maker[0].weight` is 0.001, and not 0.0005"
        ),
        slow("language: shorter training", "it has ended, and the original goes on"),
        ("autoencoder: another type", "autocast to float16"),
    ],
)
def test_a_wrong_edit_fails(name, said):
    assert said in check(MUTANTS[name].original, MUTANTS[name].edited)["difference"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("classifier: channels last", marks=pytest.mark.end_to_end),
        "classifier: no loader",
        slow("diffusion: renamed"),
        "language: fused attention",
        slow("language: reentrant checkpoint"),
        slow("language: other checkpoint"),
        "autoencoder: fused optimizer",
        slow("autoencoder: no scaler"),
        "recurrent: dropout on the last output only",
        slow("recurrent: batches listed first"),
        "recommender: loader workers",
        slow("policy: fused optimizer"),
        "counting: step worked out",
        slow("counting: fetching ahead"),
        "by_hand: torch's own optimizer",
    ],
)
def test_a_right_edit_passes(name):
    found = check(MUTANTS[name].original, MUTANTS[name].edited)
    assert (found["difference"], found["unchecked"]) == ("", "")
    assert found["steps"] >= 16
    assert found["error"] < 1e-5
    assert ("another seed" in likeness.outcome(found)) == name.endswith(
        ("channels last", "loader workers")
    )


def test_a_scheduler_that_is_gone_before_it_acted_leaves_the_edit_unchecked():
    original = MUTANTS["classifier: scheduler dropped"].original.replace("zer, 1, ", "zer, 90, ")
    edited = "\n".join(line for line in original.splitlines() if "scheduler" not in line[:20])
    assert "only one side has `scheduler` (StepLR)" in check(original, edited)["unchecked"]


SHORT = """\
import copy, torch
from torch import nn
model = nn.ModuleList([nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(torch.randn(8000, 4), 8)
for epoch in range(50):
    kept = copy.deepcopy(model.state_dict())
    if epoch == 30:
        optimizer.param_groups[0]["lr"] = 0.05
    for x in loader:
        x = nn.functional.dropout(x, 0.1)
        (model[0](x) * model[1](x)).tanh().mean().backward()
        optimizer.step(); optimizer.zero_grad()
model.load_state_dict(kept)
"""
IN_BACKWARD = """\
own = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
for p in own:
    p.register_post_accumulate_grad_hook(lambda p: own[p].step() or own[p].zero_grad())
"""
FUSED = "[nn.Linear(4, 8, bias=False)]", "torch.mul(*model[0](x).chunk(2, 1))"
WHILE = """\
    batches = iter(loader); ahead = next(batches)
    while (x := ahead) is not None:
        ahead = next(batches, None)
"""


@pytest.mark.parametrize(
    ("changes", "key", "said"),
    [
        ({"epoch == 30": "epoch == 40"}, "difference", "is 0.1, and not 0.05"),
        ({"range(50)": "range(45)"}, "difference", "fewer epochs to go"),
        ({"copy.deepcopy(": "("}, "difference", "at the script's end"),
        ({"    for x in loader:\n": WHILE}, "unchecked", "cannot skip ahead alike"),
        (
            {"nn.functional.dropout(x, 0.1)": "x * (torch.rand_like(x) > 0.1) / 0.9"},
            "unchecked",
            "draws a mask by hand",
        ),
        (
            {
                "[nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)]": FUSED[0],
                "(model[0](x) * model[1](x))": FUSED[1],
            },
            "unchecked",
            "cannot be paired",
        ),
    ],
)
def test_what_comes_late_or_cannot_be_told(changes, key, said, monkeypatch):
    monkeypatch.setitem(lockstep.PACES, Pace.FINISHING, (10, 80))
    edited = SHORT
    for old, new in changes.items():
        edited = edited.replace(old, new)
    assert said in check(SHORT, edited)[key]


def test_a_difference_just_after_the_trial_skip_is_not_put_down_to_it(monkeypatch):
    monkeypatch.setitem(lockstep.PACES, Pace.EVERY_STEP, (0.4, 16))
    original = "calls = iter(range(10**9))\n" + SHORT
    edited = original.replace("(x, 0.1)", "(x, 0.1) * 2 ** [18].count(next(calls))")
    assert "in step 19, the gradient" in check(original, edited)["difference"]


ONE_LONG_PASS = """\
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches, step = iter(torch.utils.data.DataLoader(torch.randn(9000, 4), 2)), 0
while step < 3000:
    model(next(batches)).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
    step += 1
    if step % 200 == 0:
        print(step)
"""


PASS_AFTER_PASS = ONE_LONG_PASS.replace(
    "batches, step = iter(torch.utils.data.DataLoader(torch.randn(9000, 4), 2)), 0",
    """def endless():
    while True:
        for batch in torch.utils.data.DataLoader(torch.randn(100, 4), 2):
            yield batch
batches, step = endless(), 0""",
)


@pytest.mark.parametrize("script", [ONE_LONG_PASS, PASS_AFTER_PASS], ids=["one", "many"])
def test_a_loop_and_a_pass_that_spans_its_rounds_skip_no_further_than_its_end(script, monkeypatch):
    monkeypatch.setitem(lockstep.PACES, Pace.EVERY_STEP, (0.4, 16))
    monkeypatch.setitem(lockstep.PACES, Pace.SKIPPING, (10, 5))
    assert check(script, script + "pass")["all_steps"] == 3000


def test_a_pass_that_was_left_before_training_is_no_epoch():
    script = (
        ONE_LONG_PASS[: ONE_LONG_PASS.index("batches")]
        + """\
loader = torch.utils.data.DataLoader(torch.randn(8, 4), 2)
def train(x):
    model(x).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
next(left := iter(torch.utils.data.DataLoader(torch.randn(8, 4))))
list(map(train, loader))
list(left)
list(map(train, loader))
"""
    )
    assert check(script, script + "pass")["epochs"] == 2


REPLAY = """\
import collections, random, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
memory = []
for step in range(20_000):
    memory.append(torch.randn(4))
    model(torch.stack(random.choices(memory, k=4))).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("[]", "collections.deque(maxlen=300)", True),
        ("    model(", "    memory = memory[-300:]\n    model(", True),
        ("    model(", "    if len(memory) > 300: memory.pop(0)\n    model(", True),
        ("[]", "collections.deque(maxlen=1000)", False),
    ],
)
def test_a_replay_buffer_fills_in_the_steps_that_are_skipped(old, new, differs, monkeypatch):
    monkeypatch.setitem(lockstep.PACES, Pace.EVERY_STEP, (1, 16))
    short = REPLAY.replace("20_000", "1000")
    found = check(short, short.replace(old, new))
    assert (bool(found["difference"]), found["unchecked"]) == (differs, "")


LATE = REPLAY.replace("memory = []", "memory = []; heat = 1.0; {before}").replace(
    "    model(", "    {within}\n    model("
)
BUFFER = "import csv; kept = csv.Sniffer(); kept.size = 9000; kept.rows = torch.zeros(9000)"
PLATEAU = "plan = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=10**6)"
STOPPER = "import sys; sys.path += ['site-packages']; import stops; stopper = stops.Callback(3)"
CALLBACK = "class Callback:\n    def __init__(self, patience): self.patience = patience"
CLAMPED = "if step < 0: model.bias.grad.clamp_(max=1e9)"
RECTIFIED = "(model.weight * 1e3 + 1).relu().sum().backward()"
NORMALIZED = "unit = torch.nn.functional.normalize(model.weight)"
IDLE = "shift = noisy and random.random()\n    if model.bias > 99: noisy = True"
RARELY = "with torch.no_grad(): step % 4 or "
CAPPED = "CAP = torch.tensor(20.0); torch.min(model.bias, CAP).exp().backward()"
WEIGHT_CLAMP = "with torch.no_grad(): model.weight.clamp_(-9, 9)"
NEVER = "if heat > 1: bad += 1; stop = {}"


@pytest.mark.parametrize(
    ("before", "within", "change", "said"),
    [
        (
            "",
            "heat = max(0.5, heat * 0.9999); memory[:] = [heat * torch.ones(4)]",
            ("0.5", "0"),
            "the gradient",
        ),
        ("", "rate = max(0.05, 1 - step / 9000)", ("0.05", "0.0"), "`rate` is 0, and not 0.05"),
        ("", "used = heat; heat = max(0.5, heat * 0.9999)", ("0.5", "0"), "`heat` is 0.135"),
        ("bad = 0", "assert bad < 50", ("50", "70"), "the limit for `bad` is 70, and not 50"),
        ("bad = 0", NEVER.format("bad >= 50"), ("50", "70"), "is `bad >= 70`, and not `bad >= 50`"),
        ("bad = 0; c = {'most': 5}", NEVER.format("bad > c['most']"), (": 5", ": 7"), "]` is 7,"),
        ("left = 50", "if heat > 1: left -= 1; stop = not left > 0", ("50", "70"), "`left` is 70"),
        ("gain = 0.125", "heat = heat; stop = heat < gain", (".125", ".25"), "`gain` is 0.25"),
        ("", "heat = heat; torch.tensor(heat).clamp(max=50)", ("50", "70"), "clamp(max=70)`, and"),
        ("", CLAMPED, (".clamp_(max=1e9)", ""), "clamps on its gradients is 0, and not 1"),
        ("", WEIGHT_CLAMP, (".clamp_(-9, 9)", ".clamp_(-9)"), "only one side has the max of 9 in"),
        ("", WEIGHT_CLAMP, ("with torch.no_grad(): ", RARELY), "max of 9 in `model.weight.clamp_"),
        ("", "model.bias.clamp(max=20).exp().backward()", (".clamp(max=20)", ""), "the max of 20"),
        ("", CAPPED, ("torch.min(model.bias, CAP)", "model.bias"), "the max of 20"),
        ("noisy = False", IDLE, ("noisy and ", "False and "), "read `noisy` is 0, and not 1"),
        ("", "if heat > 1: pass", ("pass", "break"), "early exits from its loop is 1, and not 0"),
        (
            STOPPER,
            "pass",
            ("k(3)", "k(9)"),
            "is Callback(patience=9), and not Callback(patience=3)",
        ),
        (STOPPER, "pass", ("; stopper = ", "; "), "a library's early stopping is absent"),
        (BUFFER, "pass", ("9000", "500"), "the size of its Sniffer is 500, and not 9000"),
        (PLATEAU, "plan.step(2.0)", ("2.0", "3.0"), "(ReduceLROnPlateau) is given 3, and not 2"),
    ],
)
def test_a_number_that_matters_late_does_not_pass(before, within, change, said, monkeypatch):
    monkeypatch.setitem(lockstep.PACES, Pace.EVERY_STEP, (1, 16))
    monkeypatch.setattr(loops, "_CONFIRMING_SHARE", 0)
    Path("site-packages").mkdir()
    Path("site-packages/stops.py").write_text(CALLBACK)
    original = LATE.format(before=before, within=within)
    found = check(original, original.replace(*change))
    assert said in found["difference"] + found["unchecked"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("if step % 10 == 0: picture = model.weight.detach().clamp(-9, 9)", "pass"),
        ("(model.weight * 1e3).clamp(min=-1).sum().backward()", RECTIFIED),
        ("unit = model.weight / model.weight.norm().clamp(min=1e-12)", NORMALIZED),
        ("model.bias.clamp(-9, 9).backward()", "torch.nn.Hardtanh(-9, 9)(model.bias).backward()"),
        (CAPPED, "model.bias.clamp(max=20).exp().backward()"),
    ],
    ids=["for_a_picture", "acting", "now_in_a_library", "hardtanh", "minimum"],
)
def test_a_clamp_that_hides_nothing_may_go(old, new, monkeypatch):
    monkeypatch.setattr(loops, "_CONFIRMING_SHARE", 0)
    found = check(*(LATE.format(before="", within=within) for within in (old, new)))
    assert (found["difference"], found["unchecked"]) == ("", "")


def test_a_clamp_in_compiled_code_may_not_go(monkeypatch):
    monkeypatch.setattr(loops, "_CONFIRMING_SHARE", 0)
    before = "bounded = torch.compile(lambda x: x.clamp(max=50).exp(), backend='eager')"
    original = LATE.format(before=before, within="bounded(model.bias).backward()")
    found = check(original, original.replace(".clamp(max=50)", ""))
    assert "only one side has" in found["unchecked"]


def test_a_slow_machine_does_not_hide_what_an_edit_restores_at_the_end(monkeypatch):
    edited = SHORT.replace("copy.deepcopy(", "(")
    monkeypatch.setitem(lockstep.PACES, Pace.FINISHING, (10, 1))
    assert "keeps `model.state_dict()` for later, where" in check(SHORT, edited)["unchecked"]


def test_a_setting_that_no_counter_is_held_to_may_differ(monkeypatch):
    monkeypatch.setitem(lockstep.PACES, Pace.EVERY_STEP, (1, 16))
    monkeypatch.setattr(loops, "_CONFIRMING_SHARE", 0)
    before = "import time; began = time.time(); workers = 2; many = workers > 1; every = 50"
    within = "shows = step % every == 0 or time.time() - began > 900; hits = torch.ones(2) > heat"
    original = LATE.format(before=before, within=within)
    found = check(original, original.replace("workers = 2", "workers = 0").replace("= 50", "= 70"))
    assert (found["difference"], found["unchecked"]) == ("", "")


def test_an_optimizer_may_step_within_backward_and_a_mere_copy_may_go():
    original = SHORT.replace("== 30", "== -1").replace("model.load_state_dict(kept)", "")
    edited = original.replace("optimizer.step(); optimizer.zero_grad()", "")
    edited = edited.replace("loader =", IN_BACKWARD + "loader =")
    found = check(original, edited.replace("copy.deepcopy(model.state_dict())", "None"))
    assert (found["difference"], found["unchecked"], found["epochs"] > 1) == ("", "", True)


@pytest.mark.parametrize(("share", "said"), [(1, ""), (0, "only after a skip")])
def test_a_failure_that_a_skip_may_have_caused_is_tested_without_one(share, said, monkeypatch):
    monkeypatch.setattr(loops, "_CONFIRMING_SHARE", share)
    original = SHORT.replace("8000", "800").replace("kept = ", "seen = 0.0; kept = ")
    ending = "        seen += float(x.abs().sum())\n    assert seen > 2400\nmodel.load"
    found = check(original, original.replace("model.load", ending))
    assert (found["difference"], bool(found["unchecked"])) == ("", bool(said))
    assert said in found["unchecked"]


def test_the_verdict_says_when_the_check_had_to_keep_autocast():
    within = 'with torch.autocast("cpu"): x = model[0](x); assert x.dtype == torch.bfloat16, "wide"'
    script = SHORT.replace("x = nn.functional.dropout(x, 0.1)", f"{within}\n        x = x.float()")
    said = likeness.outcome(check(script, script))
    assert "Autocast stayed on" in said and "wide" in said


BRIEF = """\
import torch
torch.set_num_threads(1)
class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 24
    def __getitem__(self, index): return torch.randn(4)
if __name__ == "__main__":
    model, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", enabled=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for x in torch.utils.data.DataLoader(Noisy(), 2):
        loss = model(x).square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
"""


def assert_alike(original, edited):
    found = check(original, edited)
    assert (found["difference"], found["unchecked"], found["error"] < 1e-5) == ("", "", True)


def test_an_overflow_that_a_fused_optimizer_skips_is_no_update():
    script = BRIEF.replace("enabled=False", "init_scale=2.0**127, backoff_factor=2**-40")
    assert_alike(script, script.replace("fused=True", "fused=False"))


def test_rounding_that_depends_on_the_kernel_is_off_in_the_check():
    script = BRIEF.replace("set_num_threads(1)", "set_float32_matmul_precision('medium')")
    rounded = ".sum() * (1.03 if torch.backends.mkldnn.matmul.fp32_precision == 'bf16' else 1)"
    assert_alike(script, script.replace(".sum()", rounded))


def test_a_worker_that_is_no_fork_draws_what_the_script_would():
    workers = "Noisy(), 2, num_workers=1, multiprocessing_context='spawn'"
    assert_alike(BRIEF, BRIEF.replace("Noisy(), 2", workers))


def test_a_device_needs_no_float64():
    class OnMps(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if func is torch.Tensor.cpu or (func is torch.Tensor.to and args[1] == "cpu"):
                return result.as_subclass(torch.Tensor)
            assert not isinstance(result, cls) or result.dtype != torch.float64
            return result

    assert state.norm(state.values_of(torch.ones(2, 2).as_subclass(OnMps))) == 2


def test_no_skip_goes_past_a_counted_break():
    script = (
        "import torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for epoch in range(80):\n"
        "    for i, x in enumerate(torch.utils.data.DataLoader(torch.randn(100, 2))):\n"
        "        if i >= 20:\n"
        "            break\n"
        "        optimizer.zero_grad()\n"
        "        model(x).square().sum().backward()\n"
        "        optimizer.step()\n"
    )
    like = check(script, script)
    assert (like["has_skipped"], like["all_steps"]) == (True, 1600)


def test_a_new_branch_that_never_ran_is_named():
    script = (
        "import time, torch\n"
        "weight, began = torch.ones(2, requires_grad=True), time.time()\n"
        "optimizer = torch.optim.SGD([weight])\n"
        "for step in range(20):\n"
        "    weight.sum().backward()\n"
        "    if weight.isnan().any():\n"
        "        weight.grad.zero_()\n"
        "    optimizer.step()\n"
    )
    talks = "    if step < 0:\n        print(weight[0].item())\n"
    by_the_clock = "    if time.time() - began > 3600:\n        torch.ones(10**9)\n"
    like = check(script, script + talks + by_the_clock)
    assert "The check never took its branch at new.py:12" in likeness.outcome(like)


@pytest.mark.parametrize(("item", "is_said"), [("rand", True), ("ones", False)])
def test_it_is_said_where_workers_would_draw_other_numbers(item, is_said):
    script = (
        "import torch\n"
        "class Rows(list):\n"
        f"    def __getitem__(self, index): return torch.{item}(2)\n"
        "model = torch.nn.Linear(2, 2)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for x in torch.utils.data.DataLoader(Rows(range(20)), num_workers=0):\n"
        "    model(x).sum().backward()\n"
        "    optimizer.step()\n"
    )
    like = check(script, script.replace("workers=0", "workers=1"))
    assert (like["difference"], like["draws_otherwise"]) == ("", is_said)


SEEDED = """\
import random, numpy as np, torch
class Rows(list):
    def __getitem__(self, index): return torch.ones(4) * ITEM
model = torch.nn.Sequential(torch.nn.Dropout(0), torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(1); np.random.seed(1); random.seed(1)
loader = torch.utils.data.DataLoader(Rows(range(20)), worker_init_fn=lambda _: None)
for step, x in enumerate(loader):
    (model(x).sum() * (1.1 if step == 9 else 1)).backward()
    pass
    optimizer.step(); optimizer.zero_grad()
"""
AGAIN = "torch.manual_seed(1)"
FORKED = f"with torch.random.fork_rng(devices=[]): {AGAIN}"
OWN_SEED = "generator=torch.Generator().manual_seed(7)"
TORCHS_SEED = "manual_seed(1)", "manual_seed(2)"


@pytest.mark.parametrize(
    ("both", "edit", "said"),
    [
        ({"ITEM": "torch.rand(())"}, TORCHS_SEED, "gives another batch"),
        ({"ITEM": "np.random.rand()"}, ("np.random.seed(1)", "pass"), "gives another batch"),
        (
            {"ITEM": "torch.rand(())", "worker_init": f"{OWN_SEED}, num_workers=1, worker_init"},
            ("manual_seed(7)", "manual_seed(8)"),
            "gives another batch",
        ),
        ({"ITEM": "1", "Dropout(0)": "Dropout()"}, TORCHS_SEED, "from the seed 2, and not 1"),
        ({"ITEM": "torch.rand(())"}, ("np.random.seed(1)", "pass"), ""),
        ({"ITEM": "1", "Dropout(0)": "Dropout()"}, ("pass", AGAIN), "1 as set after update 1, and"),
        ({"ITEM": "1", "Dropout(0)": "Dropout()"}, ("pass", FORKED), ""),
    ],
    ids=[
        "torch",
        "numpy",
        "generator",
        "dropout",
        "never_drawn_from",
        "again",
        "forked",
    ],
)
def test_another_seed_shows_in_the_draws_that_the_check_replaces(both, edit, said):
    script = SEEDED
    for old, new in both.items():
        script = script.replace(old, new)
    difference = check(script, script.replace(*edit))["difference"]
    assert said in difference if said else not difference


@pytest.mark.parametrize("name", ["manual_seed", "manual_seed_all"])
def test_a_gpus_own_seed_is_dated(monkeypatch, name):
    given = []
    monkeypatch.setattr(torch.cuda, name, given.append)
    monkeypatch.setattr(torch.cuda, "initial_seed", lambda: given[-1])
    with ExitStack() as stack:
        seeds = Seeds(stack, lambda: 3)
        getattr(torch.cuda, name)(7)
    assert (seeds.of_cuda(), seeds.of_torch().updates) == (("7", 3), 0)


@pytest.mark.gpu
def test_a_gpus_own_seed_shows_in_its_dropout():
    script = SEEDED.replace("ITEM", "1").replace("Dropout(0)", "Dropout()")
    script = script.replace("model(x)", "model(x.cuda())")
    script = script.replace("optimizer =", "model.cuda()\noptimizer =")
    edited = script.replace("pass", "torch.cuda.manual_seed(1)")
    assert "1 as set after update 1" in check(script, edited)["difference"]


EPOCHS = """\
import random, numpy as np, torch
class Rows(list):
    def __getitem__(self, index): return torch.rand(4) * random.random() * np.random.rand()
def seed(worker): torch.manual_seed(SEED)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Rows(range(16)), 2, worker_init_fn=seed, num_workers=WORKERS)
next(iter(loader))
for epoch in range(3):
    for x in loader:
        model(x).sum().backward()
        optimizer.step(); optimizer.zero_grad()
"""
KEPT = ", persistent_workers=True"


@pytest.mark.parametrize(
    ("seed", "old", "new", "said"),
    [
        ("42 + worker", "1" + KEPT, "1", "draws the same numbers from torch in each epoch"),
        ("42", "0", "2" + KEPT, "draws the same numbers from torch in all 2 workers"),
        ("torch.initial_seed() + 1", "0", "2", ""),
    ],
    ids=["epochs", "workers", "fresh"],
)
def test_workers_that_repeat_their_random_numbers_train_differently(seed, old, new, said):
    script = EPOCHS.replace("SEED", seed)
    found = check(script.replace("WORKERS", old), script.replace("WORKERS", new))
    assert said in found["difference"] if said else not found["difference"] + found["unchecked"]


@pytest.mark.parametrize("call", ["random.seed(1)", "np.random.seed(1)"])
def test_a_seed_that_is_set_again_in_each_epoch_trains_differently(call):
    script = (
        EPOCHS.replace("SEED", "0").replace("WORKERS", "0").replace("model =", f"{call}\nmodel =")
    )
    edited = script.replace("    for x in", f"    {call}\n    for x in")
    assert "after 1 epoch, its loader gives another batch" in check(script, edited)["difference"]


def test_workers_may_get_fresh_seeds_and_persist_beside_the_shuffles_generator():
    script = EPOCHS.replace("SEED", "torch.initial_seed() + 1").replace("rand(4) *", "rand(4) #")
    script = script.replace("worker_init_fn=seed", f"shuffle=True, {OWN_SEED}")
    edited = script.replace("WORKERS", f"1{KEPT}, worker_init_fn=seed")
    found = check(script.replace("WORKERS", "1"), edited)
    assert (found["difference"], found["unchecked"], found["draws_otherwise"]) == ("", "", True)


CLIPS = "torch.nn.utils.clip_grad_norm_(model.parameters(), {})"
BY_HAND = """\
size = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
    for p in model.parameters(): p.grad *= min(1, 4.6 / size)"""


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (CLIPS.format(4.6), "pass", "in step 10, the gradient's size is 6.94% off"),
        (BY_HAND, "pass", "in step 10, the gradient's size is 6.94% off"),
        (CLIPS.format(4.6), BY_HAND, ""),
        (CLIPS.format(9), CLIPS.format(9).replace("model.parameters()", "model[1].bias"), "finds"),
        (CLIPS.format(9), "torch.nn.utils.clip_grad_norm_(torch.ones(1), 9)", "finds is 100% off"),
        ("pass", CLIPS.format("float('inf')"), ""),
        (CLIPS.format(9), f"{CLIPS.format('torch.inf')}; {CLIPS.format(9)}", ""),
    ],
    ids=[
        "removed",
        "by_hand_removed",
        "by_hand",
        "other_weights",
        "no_gradients",
        "measures",
        "both",
    ],
)
def test_clipping_that_seldom_acts_is_compared(old, new, said):
    script = SEEDED.replace("ITEM", "1")
    difference = check(script.replace("pass", old), script.replace("pass", new))["difference"]
    assert said in difference if said else not difference


BY_VALUE = "torch.nn.utils.clip_grad_value_(model.parameters(), {})"
CLAMPS = "for p in model.parameters(): p.grad.clamp_(-{0}, {0})"


@pytest.mark.parametrize(
    ("old", "new", "difference", "unchecked"),
    [
        (BY_VALUE.format(99), "pass", "only the original calls clip_grad_value_", ""),
        (BY_VALUE.format(99), BY_VALUE.format(98), "clip_value of clip_grad_value_ is 98", ""),
        (CLAMPS.format(99), BY_VALUE.format(99), "", "only it calls clip_grad_value_"),
        (CLAMPS.format(0.1), BY_VALUE.format(0.1), "", ""),
    ],
    ids=["removed", "other_limit", "idle_by_hand", "acting_by_hand"],
)
def test_clipping_by_value_is_compared_though_it_never_acts(old, new, difference, unchecked):
    script = SEEDED.replace("ITEM", "1")
    found = check(script.replace("pass", old), script.replace("pass", new))
    for key, said in (("difference", difference), ("unchecked", unchecked)):
        assert said in found[key] if said else not found[key]


NORMALIZED = """\
import torch
from torch import nn
torch.set_num_threads(1)
x = nn.functional.avg_pool2d(torch.randn(32, 3, {size}, {size}), 5, 1, 2) * 4
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 3, 1))
{edit}
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
for step in range(6):
    nn.functional.cross_entropy(model(x), x.argmax(1)).backward()
    optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("size", "edit", "differs"),
    [
        (160, "model.to(memory_format=torch.channels_last)", False),
        (8, "model[0].bias.register_hook(lambda g: g + 1e-6)", False),  # as compiled code rounds
        (8, "model[0].bias.register_hook(lambda g: g + 1e-3)", True),
    ],
)
def test_batch_norm_may_round_otherwise(size, edit, differs):
    found = check(*(NORMALIZED.format(size=size, edit=each) for each in ("", edit)))
    assert (bool(found["difference"]), found["unchecked"]) == (differs, "")
