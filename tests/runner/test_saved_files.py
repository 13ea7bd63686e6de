"""The check that two scripts train alike, on the files that they leave."""

import json
from pathlib import Path

import pytest

import gradclock
from gradclock.runner.jobs import loops
from gradclock.runner.scheduler.repeats import Scheduler
from gradclock.runner.training import lockstep
from gradclock.runner.training.messages import Pace


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(Scheduler, "_one_part", lambda *_: [])


def assert_said(original, edited, key, said, **options):
    Path("old.py").write_text(original)
    Path("new.py").write_text(edited)
    gradclock.compare("old.py", "new.py", out="out", tracking=False, report=False, **options)
    found = json.loads(Path("out/run.json").read_text())["check"]
    for each in ("difference", "unchecked", "saves_otherwise"):
        assert said in found[each] if each == key else not found[each]


BEST = """\
import copy, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())
for step in range(12):
    model(torch.randn(4)).square().sum().backward()
    optimizer.step(); optimizer.zero_grad()
    if step < 6:
        {}
{}
"""
KEEPS, SAVES = "best = copy.deepcopy(model.state_dict())", "torch.save(best, 'best.pt')"
ALIAS = "best = model.state_dict()"

AT_ONCE = f"{ALIAS}; {SAVES}"
OTHER = "other values in best.pt"
WRAPPED = "best = {'_orig_mod.' + key: t for key, t in model.state_dict().items()}"


@pytest.mark.parametrize(
    ("old", "new", "key", "said"),
    [
        ((KEEPS, SAVES), (ALIAS, SAVES), "difference", OTHER),
        (("best = copy.deepcopy(model)", SAVES), ("best = model", SAVES), "difference", OTHER),
        ((AT_ONCE, ""), (ALIAS, SAVES.replace(".pt", ".pth")), "unchecked", OTHER),
        ((AT_ONCE, ""), (KEEPS, SAVES.replace("(best", "([best, step]")), "", ""),
        (
            (AT_ONCE, ""),
            (f"{ALIAS}; del best['bias']; {SAVES}", ""),
            "difference",
            "without `bias`",
        ),
        ((AT_ONCE, ""), (f"best = [2 * model.weight]; {SAVES}", ""), "difference", OTHER),
        ((AT_ONCE, ""), (f"{ALIAS}; step or {SAVES}", ""), "unchecked", OTHER),
        ((AT_ONCE, ""), (f"{WRAPPED}; {SAVES}", ""), "saves_otherwise", "have `_orig_mod.`"),
    ],
    ids=["alias", "whole_model", "later", "copy_later", "part", "others", "seldom", "compiled"],
)
def test_the_weights_that_are_saved_are_compared(old, new, key, said):
    assert_said(BEST.format(*old), BEST.format(*new), key, said)


AVERAGED = """\
import copy, os, threading, time, torch
from safetensors.torch import save_file
from torch.nn.utils import fuse_linear_bn_eval
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
average, adam = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0.01)
def state(**parts):
    return copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
for step in range(STEPS):
    model(torch.randn(8, 4)).square().sum().backward()
    adam.step(); adam.zero_grad()
    for old, new in zip(average.parameters(), model.parameters()):
        old.data.lerp_(new.data, 0.5)
    WITHIN
AFTER
"""
AT_5 = "if step == 5: "
WHOLE = "state(model=model, average=average, adam=adam)"
EACH_STEP = f"torch.save({WHOLE}, 'last.pt')"
NUMBERED = f"torch.save({WHOLE}, f'{{step}}.pt')"
IN_A_THREAD = f"threading.Timer(0.1, torch.save, ({WHOLE}, 'last.pt')).start()"
TIMED = f"os.mkdir(folder := str(time.time())); torch.save({WHOLE}, folder + '/last.pt')"
PARTLY = "best = {k: t if 'running' in k else t.clone() for k, t in model.state_dict().items()}"
RENAMED = "torch.save(best, 'tmp'); os.replace('tmp', 'best.pt')"
AS_SAFETENSORS = "save_file(best, 'best.pt')"
HALVED = "best = {key: t.half() for key, t in best.items()}"
AT_11, AVERAGE = "if step == 11: ", "torch.save(average.state_dict(), 'average.pt')"
ADAM = "torch.save(adam.state_dict(), 'adam.pt')"
COUNTED = "torch.save({'model': model.state_dict(), 'step': step}, 'last.pt')"
FROZEN = "torch.jit.freeze(torch.jit.trace(average[0].eval(), torch.ones(4))).save('frozen.pt')"
TRACED = "torch.jit.trace(model.eval(), torch.ones(2, 4)).save('traced.pt')"
FOLDED = "model.eval(); model[0], model[1] = fuse_linear_bn_eval(*model[:2]), torch.nn.Identity()"
DISTRIBUTED = "from torch.distributed.checkpoint import save; "
DISTRIBUTED += "save(average.state_dict(), checkpoint_id='c')"
RAW = "average[0].weight.data.numpy().tofile('weights')"
CLASSES = "torch.save({'model': model.state_dict(), 'classes': ['a', 'b']}, 'last.pt')"
SHARDS = "for key, t in average.state_dict().items(): save_file({key: t}, key)"
INT8 = "save_file({'q': (100 * average[0].weight).to(torch.int8)}, 'q.pt')"
LINKED = f"{NUMBERED}; step == 3 and os.symlink('3.pt', 'chosen.pt')"
WHOLE_MODEL = "torch.save(model.eval(), 'whole.pt')"
ONCE = f"if step == 10: {KEEPS}", "torch.save(best, 'chosen.pt')"
NO_COPY = "`best` is no copy"


def averaged(within, after="", steps=12):
    return AVERAGED.replace("WITHIN", within).replace("AFTER", after).replace("STEPS", str(steps))


@pytest.mark.parametrize(
    ("old", "new", "key", "said"),
    [
        (AT_5 + AT_ONCE, (AT_5 + ALIAS, AS_SAFETENSORS), "difference", NO_COPY),
        (AT_5 + AT_ONCE, (AT_5 + ALIAS, RENAMED), "difference", NO_COPY),
        (AT_5 + AT_ONCE, (AT_5 + PARTLY, SAVES), "difference", NO_COPY),
        (AT_5 + AT_ONCE, (AT_5 + KEEPS, f"{HALVED}; {SAVES}"), "saves_otherwise", "float16"),
        (AT_5 + AT_ONCE, ("",), "unchecked", "does not save best.pt"),
        (EACH_STEP, (EACH_STEP.replace(", adam=adam", ""),), "saves_otherwise", "without `adam`"),
        (EACH_STEP, (EACH_STEP.replace(", average=average", ""),), "unchecked", "`average`"),
        (EACH_STEP, (EACH_STEP.replace("=average", "=model"),), "difference", "other values"),
        (EACH_STEP, (f"step % 5 or {EACH_STEP}",), "unchecked", "an earlier update"),
        (EACH_STEP, (f"step % 5 or {EACH_STEP}", NUMBERED), "saves_otherwise", "earlier weights"),
        (NUMBERED, (f"step % 5 or {NUMBERED}",), "unchecked", "does not save 11.pt"),
        (NUMBERED, (f"step % 4 < 3 or {NUMBERED}",), "saves_otherwise", "does not save 10.pt"),
        (EACH_STEP, ("", IN_A_THREAD), "", ""),
        (AT_5 + TIMED, (AT_5 + TIMED.replace("=average", "=model"),), "difference", "last.pt"),
        (
            AT_11 + AVERAGE,
            (AT_11 + AVERAGE.replace("(average", "(model"),),
            "difference",
            "another",
        ),
        (
            AT_11 + AVERAGE,
            ("", AVERAGE.replace("(average", "(average.half()")),
            "saves_otherwise",
            "float16",
        ),
        (
            COUNTED,
            (COUNTED.replace(": step", ": step + 1"),),
            "unchecked",
            "values in `step`",
        ),
        (f"{AVERAGE}; {ADAM}", (AVERAGE,), "saves_otherwise", "does not save adam.pt"),
        (AT_11 + AVERAGE, ("", SHARDS), "", ""),
        (AT_11 + FROZEN, (AT_11 + FROZEN.replace("(average", "(model"),), "difference", "another"),
        (AT_11 + AT_ONCE, ("", f"{FOLDED}; {AT_ONCE}"), "unchecked", "folds BatchNorm"),
        (AT_11 + TRACED, ("", TRACED.replace(".eval()", "")), "unchecked", "aten::batch_norm"),
        (AT_11 + DISTRIBUTED, ("", DISTRIBUTED.replace("(average", "(model")), "difference", "c/"),
        (
            AT_11 + RAW,
            ("", RAW.replace("average", "model")),
            "unchecked",
            "its weights has other values",
        ),
        (AT_11 + RAW, ("", RAW), "", ""),
        (AT_11 + INT8, ("", INT8.replace("100", "400")), "unchecked", "other values in q.pt"),
        (LINKED, (LINKED.replace("'3.pt'", "'2.pt'"),), "unchecked", "chosen.pt"),
        (
            AT_11 + WHOLE_MODEL,
            ("", WHOLE_MODEL.replace(".eval()", "")),
            "unchecked",
            "`training`",
        ),
        (f"{AT_11}{KEEPS}; {ONCE[1]}", ONCE, "unchecked", "an earlier update"),
        (CLASSES, (CLASSES.replace("'a', 'b'", "'b', 'a'"),), "unchecked", "`classes`"),
    ],
    ids=[
        *("safetensors", "renamed", "buffers", "halved", "none", "no_optimizer", "no_average"),
        *("wrong_average", "less_often", "also_last", "no_last", "fewer"),
        *("thread", "timed_folder", "raw", "cast"),
        *("count", "no_optimizer_file", "shards", "frozen", "folded", "in_training"),
        *("distributed", "unread", "unread_alike", "int8", "link", "mode", "once", "classes"),
    ],
)
def test_files_are_compared_as_they_are_left(old, new, key, said):
    assert_said(averaged(old), averaged(*new), key, said)


def test_files_are_found_without_a_mount_namespace(monkeypatch):
    monkeypatch.setenv("GRADCLOCK_SANDBOX", "redirect")
    assert_said(averaged(AT_5 + AT_ONCE), averaged(AT_5 + ALIAS, RENAMED), "difference", NO_COPY)


@pytest.mark.parametrize(
    ("kept", "key", "said"), [(ALIAS, "unchecked", NO_COPY), (KEEPS, "", "")], ids=["alias", "copy"]
)
def test_a_best_that_is_the_last_after_a_skip_proves_nothing(kept, key, said, monkeypatch):
    monkeypatch.setattr(loops, "_CONFIRMING_SHARE", 0)
    monkeypatch.setitem(lockstep.PACES, Pace.EVERY_STEP, (0.4, 16))
    always = "if model.training: "
    edited = averaged(always + kept, SAVES, steps=5000)
    assert_said(averaged(always + AT_ONCE, steps=5000), edited, key, said)


IMPROVING = """\
import copy, torch
model, x, least = torch.nn.Linear(4, 4), torch.randn(16, 4), 1e9
margin = 0
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(10):
    for step in range(3):
        model(x).square().mean().backward()
        optimizer.step(); optimizer.zero_grad()
    if (loss := model(x).square().mean().item()) < least - margin:
        least = loss
        torch.save(model.state_dict(), "chosen.pt")
model.load_state_dict(torch.load("chosen.pt"))
print(model(x))
"""


@pytest.mark.parametrize(
    ("change", "key", "said"),
    [
        (("least = loss", "pass"), "unchecked", "second run"),
        (('model.load_state_dict(torch.load("chosen.pt"))', ""), "difference", "second run"),
        (("model.load_", "torch.nn.Linear(4, 4).load_"), "unchecked", "in a second model"),
        (
            ("model(x).square().mean().item", "model(x[:4]).square().mean().item"),
            "unchecked",
            "`least` is",
        ),
        (
            ("margin = 0", "margin = 1e-9"),
            "unchecked",
            "`margin` is 1e-09, where the original's is 0",
        ),
        (("- margin", "- 1e-9"), "unchecked", "best score is 1e-09, where the original's is 0"),
        (("torch.save", "if epoch < 99: torch.save"), "unchecked", "further tests"),
        (("if (loss", "if epoch and (loss"), "unchecked", "`least` is unset"),
        (("least = loss", "least = min(least, loss)"), "", ""),
    ],
    ids=[
        "always",
        "not_restored",
        "restored_elsewhere",
        "other_score",
        "margin",
        "literal",
        "further_test",
        "validated_later",
        "alike",
    ],
)
def test_the_choice_of_the_best_is_compared_though_the_last_is_best(change, key, said):
    assert_said(IMPROVING, IMPROVING.replace(*change), key, said)


def test_the_scores_in_a_list_are_compared_if_the_best_is_looked_up_in_it():
    original = "states, losses = [], []\n" + averaged(
        "states.append(state(model=model)); losses.append(1 / (1 + step))",
        "torch.save(states[losses.index(min(losses))], 'chosen.pt')",
    )
    assert_said(original, original.replace("(1 + step)", "(2 + step)"), "unchecked", "`losses`")


def test_a_librarys_best_score_is_compared():
    original = "import logging; callback = logging.Filter(); callback.best_score = None\n"
    original += averaged(f"if step % 2: callback.best_score = 1 / step; {AT_ONCE}")
    edited = original.replace("step % 2", "step % 4 == 3")
    assert_said(original, edited, "unchecked", "`best_score` is unset")


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("model[0].weight.detach().sin()", "model[0].weight.detach().cos()", "unchecked"),
        ("torch.rand(64, generator=torch.manual_seed(os.getpid()))", "torch.zeros(64)", ""),
    ],
    ids=["predictions", "unrepeatable"],
)
def test_an_array_of_results_counts_if_the_original_repeats_it(old, new, key):
    Path("old.py").write_text(averaged("", f"torch.save({old}, 'results.pt')"))
    Path("new.py").write_text(averaged("", f"torch.save({new}, 'results.pt')"))
    gradclock.compare("old.py", "new.py", out="out", tracking=False, report=False)
    found = json.loads(Path("out/run.json").read_text())["check"]
    assert "results.pt has other values" in found[key or "saves_otherwise"]
    assert bool(found["unchecked"]) == bool(key)


@pytest.mark.parametrize(("saved", "key"), [("average", "saves_otherwise"), ("model", "unchecked")])
def test_a_text_may_hold_the_time_beside_its_weights(saved, key):
    dump = "print(time.perf_counter() % 1e-3, NAME[0].weight.tolist(), file=open('w.txt', 'w'))"
    original, edited = (averaged("", dump.replace("NAME", name)) for name in ("average", saved))
    assert_said(original, edited, key, "w.txt")


ON_RANKS = """\
import copy, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
average, keeps = copy.deepcopy(model.module), True
for step in range(12):
    model(torch.randn(4)).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
    for old, new in zip(average.parameters(), model.parameters()) if keeps else ():
        old.data.lerp_(new.data, 0.5)
if keeps:
    model.module.load_state_dict(average.state_dict())
"""


@pytest.mark.parametrize(
    ("rank", "within", "key", "said"),
    [
        (0, "", "unchecked", "only rank 0 has `average."),
        (1, "", "difference", "on rank 0"),
        (0, "; average(torch.ones(4))", "difference", "on rank 1"),
    ],
)
def test_an_average_that_one_rank_keeps(rank, within, key, said):
    original = ON_RANKS.replace("zero_grad()", f"zero_grad(){within}")
    edited = original.replace("True", f"dist.get_rank() == {rank}")
    assert_said(original, edited, key, said, ranks=2)


def test_weights_that_only_the_first_rank_loads_are_unchecked():
    edited = ON_RANKS.replace("\nif keeps:", "\nif dist.get_rank() == 0:")
    assert_said(ON_RANKS, edited, "unchecked", "only rank 0 has `model.", ranks=2)


def test_so_they_are_where_the_last_weights_are_the_best():
    start = "import torch.distributed as dist; dist.init_process_group('gloo')\n"
    original = start + IMPROVING.replace('torch.save(model.state_dict(), "chosen.pt")', KEEPS)
    original = original.replace('torch.load("chosen.pt")', "best")
    edited = original.replace("model.load_", "if dist.get_rank() == 0: model.load_")
    assert_said(original, edited, "unchecked", "second run", ranks=2)


def test_statistics_that_are_saved_before_training_are_compared():
    original = "import numpy; numpy.save('std.npy', [3.0, 2.0])\n" + averaged("")
    assert_said(original, original.replace("3.0", "1.0"), "unchecked", "std.npy")


def test_a_loss_may_be_logged_less_often():
    original = averaged("", "torch.save(torch.ones(12), 'losses.pt')")
    assert_said(original, original.replace("ones(12)", "ones(3)"), "saves_otherwise", "size")


def test_statistics_that_change_after_the_best_was_loaded_are_a_difference():
    tested = "model.load_state_dict(best); model.eval()(torch.randn(8, 4))"
    original = averaged(AT_5 + AT_ONCE, tested)
    edited = original.replace(".eval()", "")
    assert_said(original, edited, "difference", "running_")


FOLDS = """\
import copy, torch
for fold in range(3):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(6):
        for step in range(3):
            model(torch.randn(4)).square().mean().backward()
            optimizer.step(); optimizer.zero_grad()
        if epoch != 4 + fold % 2:
            best = copy.deepcopy(model.state_dict())
    torch.save(best, f"{fold}.pt")
"""
TO_DISK = FOLDS.replace(f"{KEEPS}\n    torch.save(best", "torch.save(model.state_dict()")
AS_A_MODEL = FOLDS.replace("(model.state_dict())", "(model)").replace("(best", "(best.state_dict()")


@pytest.mark.parametrize("edited", [TO_DISK, AS_A_MODEL], ids=["to_disk", "as_a_model"])
def test_each_fold_may_keep_its_best_in_another_way(edited):
    assert_said(FOLDS, edited, "", "")
    assert_said(edited, FOLDS, "", "")


def test_another_choice_of_copies_does_not_pass_before_the_end(monkeypatch):
    monkeypatch.setattr(lockstep, "PACES", dict.fromkeys(Pace, (10, 8)))
    original = averaged(f"if step < 3: {KEEPS}", SAVES, steps=5000)
    original = original.replace("for step in range(5000):", "step = 0\nwhile (step := step + 1):")
    assert_said(
        original, original.replace("step < 3", "step % 2"), "unchecked", "other values in `"
    )


IN_A_DICT = """\
import torch
def main():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    average = {key: t.clone() for key, t in model.state_dict().items()}
    for step in range(12):
        model(torch.randn(4)).square().mean().backward()
        optimizer.step(); optimizer.zero_grad()
        for key, t in model.state_dict().items():
            average[key] = average[key].lerp(t, 0.1)
    model.load_state_dict(average)
    print(model(torch.ones(4)))
main()
"""


def test_an_average_may_be_updated_in_place():
    assert_said(IN_A_DICT, IN_A_DICT.replace("= average[key].lerp", ".lerp_"), "", "")


LATE_AVERAGE = """\
import torch
from torch.optim.swa_utils import AveragedModel
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
average = AveragedModel(model)
for step in range(14):
    model(torch.randn(4)).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
    if step >= 9:
        average.update_parameters(model)
"""


def test_an_average_may_be_made_when_it_is_first_needed():
    made = "average = AveragedModel(model)"
    late = LATE_AVERAGE.replace(f"{made}\n", "").replace(
        "    if", f"    if step == 9: {made}\n    if"
    )
    assert_said(LATE_AVERAGE, late, "", "")
    assert_said(LATE_AVERAGE, late.replace(">= 9", "> 9"), "difference", "`average.")


SUMMED = LATE_AVERAGE.replace("AveragedModel(model)", "[0, 0]").replace(
    "average.update_parameters(model)",
    "average = [total + weight.detach() for total, weight in zip(average, model.parameters())]",
)


@pytest.mark.parametrize(("count", "key"), [(5, "unchecked"), (6, "difference")])
def test_an_average_that_differs_on_the_way_is_judged_at_the_end(count, key):
    original = LATE_AVERAGE + "torch.save(average.module.state_dict(), 'mean.pt')"
    mean = f"dict(weight=average[0] / {count}, bias=average[1] / {count})"
    edited = SUMMED + f"torch.save({mean}, 'mean.pt')"
    assert_said(original, edited, key, "`average.")


def test_batch_norms_count_of_batches_is_no_difference():
    edited = averaged("model[1].num_batches_tracked.zero_()")
    assert_said(averaged(""), edited, "", "")


def test_weights_that_are_restored_only_to_be_saved_are_no_difference():
    restored = f"model.load_state_dict(best); {AT_ONCE}"
    assert_said(BEST.format(KEEPS, SAVES), BEST.format(KEEPS, restored), "unchecked", "in a file")
