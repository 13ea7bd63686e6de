"""Each rewrite is written where it fits, and then computes what the original did."""

import ast
import runpy
import sys
import textwrap
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gradclock
from gradclock.profiler import tune
from gradclock.profiler.charges import Site
from gradclock.profiler.fixes import attention, loops, repeats, totals
from gradclock.profiler.patches import applying
from gradclock.profiler.patches.bindings import source_of
from support import shell

HEAD = "import gc, math\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
HERE = "  # here"


def result_of(text):
    Path("ran.py").write_text(text)
    torch.manual_seed(0)
    return runpy.run_path("ran.py", run_name="__main__")["result"]


def written(code):
    """Its file and its text."""
    text = HEAD + textwrap.dedent(code)
    Path("train.py").write_text(text)
    return str(Path("train.py").resolve()), text


def edited_alike(text, edits):
    """The edited text, once that has given the same result."""
    [new] = applying.applied({}, edits).values()
    torch.testing.assert_close(result_of(new.decode()), result_of(text))
    return new.decode()


def rewritten(write, code):
    """With a clue at the marked line. None if nothing is edited."""
    file, text = written(code)
    line = text[: text.index(HERE)].count("\n") + 1
    edits = list(write(SimpleNamespace(site=Site(file, line, ""))))
    return edited_alike(text, edits) if edits else None


SELECTING = """
x, result = torch.randn(2, 5, 3), 0
for t in range(5):
    result = result / 2 + x[:, t]  # here
"""
LISTING = """
x = torch.randn(2, 5, 3)
result = [x[:, t] for t in range(x.shape[1])]  # here
"""
JOINING = """
result = torch.zeros(2, 1)
for t in range(5):
    result = torch.cat([result, torch.randn(2, 1)], dim=1)  # here
"""
WRITING = """
result = torch.zeros(2, 5)
for t in range(5):
    result[:, t] = torch.randn(2)  # here
"""
ONE_HOT = """
table, ids = torch.randn(7, 3), torch.tensor([1, 5])
codes = F.one_hot(ids, 7).float()
result = codes @ table  # here
"""
LAYER = """
layer, ids = nn.Linear(7, 3), torch.tensor([1, 5])
result = layer(F.one_hot(ids, 7).float())  # here
"""
TIDYING = """
for result in range(2):
    print(result)
    gc.collect()  # here
"""
ADDING = """
total = 0.0
for t in range(5):
    total += torch.randn(3).sum().item() * 2  # here
result = float(f"{total / 5:.12f}")
"""
KEEPING = """
result = []
for t in range(2):
    result.append(nn.Linear(2, 1)(torch.ones(2)) + 1)  # here
"""


def on_the_device(clue):
    return totals._on_the_device(clue, ".double()")


def without_graph(clue):
    return totals._without_graph(*clue.site[:2])


@pytest.mark.parametrize(
    ("write", "code", "has", "lacks"),
    [
        (loops._unbound, SELECTING, "x_pieces = x.unbind(1)\nfor", "x[:, t]"),
        (loops._unbound, LISTING, "result = list(x.unbind(1))", "x[:, t]"),
        (loops._unbound, LISTING.replace("x.shape[1]", "3"), "[x_pieces[t] for", "x[:, t]"),
        (loops._joined_once, JOINING, "\nresult = torch.cat(result_parts, 1)", "cat([result"),
        (loops._stacked_once, WRITING, "= torch.stack(result_pieces, 1)", "[:, t]"),
        (loops._stacked_once, WRITING.replace("range(5)", "range(3)"), "stack", "[:, t]"),
        (loops._stacked_once, WRITING.replace("range(5)", "range(0)"), "stack", "[:, t]"),
        (partial(loops._looked_up, biased={"layer": True}), LAYER, "+ layer.bias", "one_hot"),
        (
            partial(loops._looked_up, biased={"layer": False}),
            LAYER.replace("3)", "3, bias=False)"),
            "F.embedding(ids, layer.weight.T)",
            "layer.bias",
        ),
        (loops._looked_up, ONE_HOT, "result = F.embedding(ids, table)", "one_hot"),
        (repeats._untidied, TIDYING, "print", "gc.collect"),
        (on_the_device, ADDING, "{float(total) / 5:.12f}", "item"),
        (without_graph, KEEPING, "(torch.ones(2)) + 1).detach())", "1)  #"),
    ],
)
def test_a_rewrite_at_a_findings_line(write, code, has, lacks):
    new = rewritten(write, code)
    assert has in new
    assert lacks not in new


@pytest.mark.parametrize(
    ("write", "code"),
    [
        (loops._unbound, f"{SELECTING}    x = x * 2\n"),
        (loops._unbound, f"{SELECTING}    x[:, t - 1] = result\n"),
        (loops._unbound, SELECTING.replace("range(5)", "torch.tensor([[0, 1]])")),
        (loops._joined_once, f"{JOINING}    print(result.sum())\n"),
        (loops._stacked_once, f"{WRITING}    if t == 2:\n        break\n"),
        (loops._stacked_once, WRITING.replace("randn(2)", "randn(2) + result[:, t - 1]")),
        (loops._stacked_once, WRITING.replace("range(5)", "range(1, 5)")),
        (loops._joined_once, f"def peek():\n    print(result)\n{JOINING}    peek()\n"),
        (loops._looked_up, f"{ONE_HOT}print(codes)\n"),
        (loops._looked_up, ONE_HOT.replace("result =", "ids = ids + 1\nresult =")),
    ],
)
def test_a_rewrite_is_not_written_where_it_would_change_the_result(write, code):
    assert rewritten(write, code) is None


ATTENDING = """
q, k, v = torch.randn(3, 2, 2, 5, 4)
mask, drop = torch.ones(5, 5).tril(), nn.Dropout(0.5).eval()
"""
IN_STEPS = """\
scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
scores = scores.masked_fill(mask == 0, float("-inf"))
weights = F.softmax(scores, dim=-1)  # here
weights = drop(weights)
result = weights @ v
"""
IF_MASKED = """\
scores = torch.matmul(q, k.transpose(2, 3)) / 3
if mask is not None:
    scores = scores.masked_fill(mask == 0, -1e9)
result = torch.matmul(scores.softmax(-1), v)  # here
"""


def fused(clue):
    source = source_of(clue.site.file)
    return attention._fused(source, source.at(clue.site.line, ast.stmt)[0])


@pytest.mark.parametrize(
    "code", [IN_STEPS, IF_MASKED, "result = (q @ k.mT).softmax(-1) @ v  # here"]
)
def test_attention_that_is_written_out_is_fused(code):
    new = rewritten(fused, ATTENDING + code)
    assert "F.scaled_dot_product_attention(q" in new
    assert "softmax" not in new


@pytest.mark.parametrize(
    "mask", ["torch.ones(5, 5).tril(-1)", "torch.eye(2)[1].view(2, 1, 1, 1)", "None"]
)
def test_a_row_that_a_number_hides_whole_keeps_its_result_and_gradients(mask):
    setup = f"q, k, v = all_three = torch.randn(3, 2, 2, 5, 4, requires_grad=True)\nmask = {mask}\n"
    gradients = "result = result, torch.autograd.grad(result.square().sum(), all_three)\n"
    assert "softmax" not in rewritten(fused, setup + IF_MASKED + gradients)


@pytest.mark.parametrize(
    "code",
    [
        f"{IN_STEPS}print(weights)",
        IN_STEPS.replace("dim=-1", "dim=-2"),
        IN_STEPS.replace('float("-inf")', "-1"),
        IN_STEPS.replace("weights = drop(weights)", "weights = weights * mask"),
        IN_STEPS.replace("weights = drop(weights)", "q = q + 1"),
    ],
)
def test_attention_that_does_more_is_left(code):
    assert rewritten(fused, ATTENDING + code) is None


LOOP = """
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
other, x = nn.Sequential(nn.Linear(256, 256), nn.Tanh()), torch.randn(256, 256)
own = torch.optim.SGD(model.parameters(), 0.01)
others = torch.optim.SGD(other.parameters(), 0.01)
{setup}
for step in range(3 if "ran" in __file__ else 9999):
    own.zero_grad()
{body}
    own.step()
result = [*model.parameters(), *other.parameters()]
"""
CRITIC = """\
fake = other(other(x))
model(fake).mean().backward()
own.step()
others.zero_grad()
model({}).mean().backward()
others.step()
own.zero_grad()
"""
TABLE = "torch.arange(400_000.0).sin().sort().values[:256]"
SCRIPTS = {
    "no_grad": (CRITIC.format("other(x)"), "", "with torch.no_grad():\n        fake ="),
    "detach": (
        CRITIC.format("fake").replace("ward()", "ward(retain_graph=True)"),
        "",
        "fake.detach()",
    ),
    "own_weights_only": (
        CRITIC.format("other(x)").replace("other(other(x))", "x"),
        "",
        "backward(inputs=list(other.parameters()))",
    ),
    "compute_once": (f"code = {TABLE}\nmodel(x + code).mean().backward()", "", f"\ncode = {TABLE}"),
    "reuse": ("(model(x).mean() + model(x).std()).backward()", "", "model_result = model(x)"),
    "reuse in a loop": (
        "h = 0\nfor t in range(6):\n    h = (model(x) + h).tanh()\nh.mean().backward()",
        "",
        "model_result = model(x)\n    for t in",
    ),
    "one_backward": (
        "y = model(x)\ny.mean().backward(retain_graph=True)\ny.std().backward()",
        "",
        "(y.mean() + y.std()).backward()",
    ),
    "no_checkpointing": (
        "checkpoint(model, x, use_reentrant=False).mean().backward()",
        "from torch.utils.checkpoint import checkpoint",
        "model(x).mean()",
    ),
    "no_attention_weights": (
        "y, _ = model(x, x, x)\ny.mean().backward()",
        "model = nn.MultiheadAttention(256, 8)\nown = torch.optim.SGD(model.parameters(), 0.01)",
        "need_weights=False",
    ),
    "no_argument_checks": (
        "torch.distributions.Normal(model(x), 1).log_prob(x).mean().backward()",
        "",
        "set_default_validate_args(False)",
    ),
}


def proposed(monkeypatch, **settings):
    """For train.py."""
    found = {}
    monkeypatch.setattr(tune.Tuning, "search", lambda _, seen: found.update(seen.proposals))
    gradclock.tune("train.py", seconds=0.01, **settings)
    return found


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_rewrite_that_follows_from_what_the_loop_ran(name, monkeypatch):
    body, setup, has = SCRIPTS[name]
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    _, text = written(LOOP.format(setup=setup, body=textwrap.indent(body, "    ")))
    assert has in edited_alike(text, proposed(monkeypatch)[name.split()[0]].rewrites)


@pytest.mark.skipif(sys.platform != "linux", reason="It sets glibc's allocator.")
def test_freed_memory_is_kept_for_the_next_step(monkeypatch):
    Path("train.py").write_text(
        "import resource\nimport torch\n\nweight = torch.ones(1, requires_grad=True)\n"
        "for step in range(20):\n"
        "    weight.sum().backward()\n"
        "    [b'x' * (step + 2**20) for _ in range(200)]\n"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)\n"
    )
    [edited] = applying.applied({}, proposed(monkeypatch)["keep_freed_memory"].rewrites).values()
    Path("kept.py").write_bytes(edited)
    before, after = (int(shell(sys.executable, name).stdout) for name in ("train.py", "kept.py"))
    assert after < before / 2


def test_a_result_that_a_later_step_writes_to_is_not_cached(monkeypatch):
    setup = f"def table():\n    return {TABLE}"
    body = "    offsets = table()\n{}    model(x + offsets).mean().backward()"
    for late, is_cached in ("", True), ("    if step == 9000:\n        offsets *= 2\n", False):
        written(LOOP.format(setup=setup, body=body.format(late)))
        assert ("compute_once" in proposed(monkeypatch)) == is_cached


@pytest.mark.parametrize(
    ("late", "is_conditional"),
    [("print(a.sum())", False), ("a[0] = 0", True), ("a.mul_(2)", True), ("a /= 2", True)],
)
def test_a_constant_whose_input_a_rare_call_changes_has_a_condition(
    late, is_conditional, monkeypatch
):
    setup = f"table = torch.randn(300, 300)\ndef prune(a):\n    {late}"
    body = "    top = (table @ table @ table).max()\n    (model(x) * top).mean().backward()\n"
    written(LOOP.format(setup=setup, body=f"{body}    if step == 9000:\n        prune(table)"))
    assert bool(proposed(monkeypatch)["compute_once"].condition) == is_conditional


VALIDATING = """
def validate():
    model.eval()
    loss = (x.repeat(64, 1) * model[0].bias).tanh().tanh().tanh().mean().item()
    model.train()
    return loss
"""


def test_a_function_that_only_validates_is_decorated(monkeypatch):
    body = "    print(validate())\n    model(x).mean().backward()"
    _, text = written(LOOP.format(setup=VALIDATING, body=body))
    new = edited_alike(text, proposed(monkeypatch)["no_grad"].rewrites)
    assert "@torch.no_grad()\ndef validate():" in new


def test_what_code_that_has_not_run_could_need_is_a_condition(monkeypatch):
    rare = "if step < 0:\n    fake.sum().backward()\n    best = copy.deepcopy(model)"
    body = textwrap.indent(CRITIC.format("other(x)") + rare, "    ")
    written(LOOP.format(setup="import copy", body=body))
    found = proposed(monkeypatch)
    assert found["no_grad"].condition.startswith("train.py:22, which has not run, needs none")
    assert found["compile"].condition.endswith("and train.py:23 does that")


ALTERED = """
from torch.utils.data import DataLoader

class Images(torch.utils.data.Dataset):
    mixes, x = False, torch.randn(4096, 2, 4, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        sum(range(3000))
        return self.x[index].roll(1, 0) if self.mixes else self.x[index]

images, drop = Images(), nn.Dropout(0.0)
model = nn.Sequential(nn.Conv2d(2, 64, 3, padding=1), drop, nn.Conv2d(64, 64, 3))
optimizer = torch.optim.SGD(model.parameters())
loader = DataLoader(images, 256)
for epoch in range(50):
    for x in loader:
        first = model(x)
        second = model(x)
        (first * second).mean().backward()
        optimizer.step()
    if first.mean() > 1e9:
        {later}
"""


@pytest.mark.parametrize(
    ("later", "conditional"),
    [
        ("print(epoch)", set()),
        ("images.mixes = True", {"whole_batches"}),
        ("drop.p = 0.1", {"reuse"}),
        ("drop.register_forward_hook(print)", {"reuse"}),
        ("quantize_dynamic(model)", {"reuse"}),
        ("save_file(model.state_dict(), 'best')", {"channels_last"}),
    ],
)
def test_later_code_may_undo_what_a_change_counts_on(later, conditional, monkeypatch):
    written(ALTERED.format(later=later))
    found = proposed(monkeypatch)
    names = "whole_batches", "reuse", "channels_last"
    assert {name for name in names if found[name].condition} == conditional


TWO_VIEWS = """
rate = 0.0
def view(x):
    return model({})
"""


@pytest.mark.parametrize(
    ("noisy", "later", "is_conditional"),
    [
        ("F.dropout(x, rate)", "rate = 0.3 if loss < -1e9 else 0.0", True),
        ("x + torch.randn_like(x) if rate else x", "if loss < -1e9: rate = 0.3", True),
        ("F.dropout(x, rate)", "print(rate)", False),
        ("x + rate", "if loss < -1e9: rate = 0.3", False),
    ],
)
def test_a_call_that_may_come_to_draw_noise_is_reused_only_on_a_condition(
    noisy, later, is_conditional, monkeypatch
):
    body = f"first = view(x)\nloss = (first * view(x)).mean()\nloss.backward()\n{later}"
    written(LOOP.format(setup=TWO_VIEWS.format(noisy), body=textwrap.indent(body, "    ")))
    assert bool(proposed(monkeypatch)["reuse"].condition) == is_conditional


def test_attention_is_fused_only_on_a_condition_if_a_hook_may_come(monkeypatch):
    body = (
        "q = model(x).view(2, -1, 16)\nweights = (q @ q.transpose(-2, -1) / 4).softmax(-1)\n"
        "(weights @ q).mean().backward()\nif step < 0:\n    model.register_forward_hook(print)"
    )
    written(LOOP.format(setup="", body=textwrap.indent(body, "    ")))
    assert "`register_forward_hook` at" in proposed(monkeypatch)["fused_attention"].condition


WITH_A_FLAG = """
import argparse, time

class Rows(list):
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.rand(2)

parser = argparse.ArgumentParser()
parser.add_argument("-j", "--num-workers", type=int, default=0)
args = parser.parse_args()
model = nn.Linear(2, 2)
for x in torch.utils.data.DataLoader(Rows(range(400)), 4, num_workers=args.num_workers):
    model(x).sum().backward()
"""


@pytest.mark.parametrize("argv", ["", "-j 0"])
def test_workers_are_set_by_their_flags_default_unless_it_was_typed(argv, monkeypatch):
    written(WITH_A_FLAG)
    fix = proposed(monkeypatch, argv=argv)["workers"]
    if argv:
        assert "takes num_workers from `args.num_workers`" in fix.refusal
    else:
        [new] = applying.applied({}, fix.rewrites).values()
        assert b"default=0" not in new
        assert b"num_workers=args.num_workers, persistent_workers=args.num_workers > 0" in new


UNDER_THE_TRAINER = """
from transformers import Trainer, TrainingArguments


class Model(nn.Sequential):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


model = Model(*[nn.Linear(2, 2) for _ in range(40)])
settings = TrainingArguments("out", max_steps=40, use_cpu=True, report_to=[], optim="adamw_torch")
Trainer(model, settings, train_dataset=[{"x": x} for x in torch.randn(320, 2)]).train()
result = model[-1].bias
"""


def test_under_the_trainer_its_own_arguments_are_set(monkeypatch):
    _, text = written(UNDER_THE_TRAINER)
    found = proposed(monkeypatch)
    assert 'optim="adamw_torch_fused")' in edited_alike(text, found["fused"].rewrites)
    assert b", bf16=True)" in [*applying.applied({}, found["bf16"].rewrites).values()][0]
