"""Scripts on two real ranks, over gloo."""

import os
from pathlib import Path

import psutil
import pytest
import torch

import gradclock
from gradclock.cli import main
from gradclock.commands.arguments import parse
from gradclock.profiler import tune
from gradclock.profiler.patches import applying
from gradclock.runner.jobs import loops
from support import CASES
from training_script import QUICK

BRIEF = {"workers": 5, "seconds": 0.01}
SCRIPT = """\
import os, time
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def train(rank, size):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29517", rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(TensorDataset(torch.randn(320, 4)), 8)
    for epoch in range(1000):
        for index, (x,) in enumerate(loader):
            pass
            loss = model(x).square().mean()
            loss.backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()

if __name__ == "__main__":
    train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
"""
LAUNCH = SCRIPT.splitlines()[-1].strip()
FORKS = """\
for rank in range(2):
        last = torch.multiprocessing.get_context("fork").Process(target=train, args=(rank, 2))
        last.start()
    last.join()"""
AS_LIGHTNING_DOES = """\
import subprocess, sys
    if not (rank := int(os.environ.get("LOCAL_RANK", 0))):
        subprocess.Popen([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"})
    train(rank, 2)"""
NOISY = {
    "def train(": "class Noise(list):\n    __getitem__ = lambda *_: [torch.rand(4)]\ndef train(",
    "TensorDataset(torch.randn(320, 4)), 8": "Noise(range(320)), 8, num_workers=1, SEEDING",
    "SEEDING": "worker_init_fn=lambda _: torch.manual_seed(rank)",
}
SHARDED = {
    "nn.parallel.DistributedDataParallel(nn.Linear(4, 2))": "fully_shard(nn.Linear(4, 2))",
    "from torch import nn": "from torch import nn; from torch.distributed.fsdp import fully_shard",
}


def written(changes=None, name="train.py"):
    text = SCRIPT
    for old, new in (changes or {}).items():
        assert old in text
        text = text.replace(old, new, 1)
    Path(name).write_text(text)
    return name


def test_it_runs_as_one_rank_by_default():
    result = gradclock.explain(written(), **BRIEF)
    assert result.lines
    assert not result.ranks


@pytest.mark.parametrize(
    ("launch", "ranks"),
    [
        (LAUNCH, 2),
        ("torch.multiprocessing.spawn(train, (2,), 2)", None),
        (FORKS, None),
        (AS_LIGHTNING_DOES, None),
    ],
    ids=["torchrun", "spawn", "forks", "subprocess"],
)
def test_a_slow_rank_is_named_with_its_line_however_it_was_started(launch, ranks):
    slow = "rank and time.sleep(0.05); Path('note').write_text('')"
    changes = {LAUNCH: launch, "pass": slow, "os, time": "os, time; from pathlib import Path"}
    result = gradclock.explain(written(changes), ranks=ranks, **BRIEF)
    first, [quick, slow] = result.findings[0], result.ranks
    assert (first.kind, first["rank"], first.line) == ("communication", 1, 14)
    assert quick["waiting_s"] > slow["waiting_s"]
    assert first.fix.endswith("train.py edited.py" + " ranks=2" * bool(ranks))
    assert result.answer.startswith("Rank 1 is slow at train.py:14")
    assert os.listdir() == ["train.py"]


def test_needless_exchanges_are_found_and_needed_ones_spared(monkeypatch):
    monkeypatch.setattr(tune.Tuning, "search", lambda _, seen: fixes.update(seen.proposals))
    calls = """\
dist.all_reduce(x)
            dist.all_reduce(torch.ones(1 << 20))"""
    fixes, asked = {}, "nn.Linear(4, 2), find_unused_parameters=True)"
    result = gradclock.tune(written({"nn.Linear(4, 2))": asked, "pass": calls}), ranks=2, **BRIEF)
    found = {(each.cause, each.line) for each in result.findings}
    wanted = {
        ("find_unused_parameters", 9),
        ("logging_collective", 15),
        ("synced_accumulation", 17),
    }
    assert found >= wanted
    assert not {("logging_collective", 14), ("repeated_backward", 16)} & found
    names = "no_sync", "no_unused_search", "gradient_as_bucket_view"
    [text] = applying.applied({}, [r for name in names for r in fixes[name].rewrites]).values()
    assert b"find_unused_parameters=False, gradient_as_bucket_view=True)" in text
    assert (
        b"            with contextlib.nullcontext() if index % 2 else model.no_sync():\n"
        b"                loss = model(x).square().mean()\n"
        b"                loss.backward()\n"
        b"            if index % 2:\n"
    ) in text
    assert not any(fixes[name].condition for name in names)


UPDATE = "if index % 2:\n                optimizer.step()\n                optimizer.zero_grad()"
SKIPS = """\
if index % 4 != 3:
                continue
            optimizer.step()
            optimizer.zero_grad()
        optimizer.step()"""
SCHEDULED = {"loader =": "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)\n    loader ="}
SPARE = {
    "nn.Linear(4, 2))": "net, find_unused_parameters=True)",
    "model =": "net = nn.Linear(4, 2); net.spare = nn.Linear(1, 1); model =",
}


@pytest.mark.parametrize(
    ("changes", "wanted", "conditions"),
    [
        (
            {"320": "32", UPDATE: "pass\n        optimizer.step()\n        optimizer.zero_grad()"},
            ["if index == len(loader) - 1 else model.no_sync():"],
            {"no_sync": ""},
        ),
        (
            {"320": "3200", UPDATE: f"{SKIPS}\n"},
            ["if not (index % 4 != 3) else model.no_sync():"],
            {"no_sync": "train.py:21"},
        ),
        (
            SCHEDULED | SPARE | {UPDATE: f"{UPDATE}\n            scheduler.step()"},
            ["if index % 2 else model.no_sync():", "parameters=False, static_graph=True)"],
            {"no_sync": "", "static_graph": ""},
        ),
    ],
    ids=["after_the_loop", "left_over", "scheduler_and_spare_weights"],
)
def test_no_sync_finds_the_last_pass(changes, wanted, conditions, monkeypatch):
    monkeypatch.setattr(tune.Tuning, "search", lambda _, seen: fixes.update(seen.proposals))
    fixes = {}
    gradclock.tune(written(changes), ranks=2, **BRIEF)
    [text] = applying.applied({}, [r for name in conditions for r in fixes[name].rewrites]).values()
    assert [part for part in wanted if part not in text.decode()] == []
    assert {
        name: fixes[name].condition.split(" ")[0].strip(",") for name in conditions
    } == conditions


def test_gradients_that_are_read_between_the_passes_need_their_exchange():
    read = {"if index % 2:": "model.module.bias.grad.clamp_(-1, 1)\n            if index % 2:"}
    findings = gradclock.explain(written(read), ranks=2, **BRIEF).findings
    assert "synced_accumulation" not in {each.cause for each in findings}


def test_the_ranks_see_each_others_files_and_a_used_search_is_spared():
    share = """\
rank or torch.save(model.module, "shared.pt")
    dist.barrier()
    torch.load("shared.pt", weights_only=False)
    optimizer ="""
    result = gradclock.explain(written(SPARE | {"optimizer =": share}), ranks=2, **BRIEF)
    assert "find_unused_parameters" not in {each.cause for each in result.findings}
    assert os.listdir() == ["train.py"]


def test_one_rank_may_work_on_after_the_other_has_ended():
    ending = {"range(1000)": "range(1)", LAUNCH: f"{LAUNCH}; time.sleep(1.5 * dist.get_rank())"}
    assert len(gradclock.explain(written(ending), ranks=2, **BRIEF).ranks) == 2


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("1 / 0", ["Rank 1 of train.py failed", 'train.py", line 14', "ZeroDivisionError"]),
        ("os.abort()", ["Rank 1 died at ", "train.py:14"]),
        ("time.sleep(999)", ["Rank 1 hangs at ", "train.py:14. Rank 0 waits at ", "train.py:16"]),
    ],
)
def test_a_rank_that_fails_is_named_and_leaves_no_process(fault, said, capsys):
    before = set(psutil.Process().children(recursive=True))
    script = written({"pass": f"rank and index == 3 and {fault}"})
    limit = "timeout=6" if "sleep" in fault else "timeout=60"
    assert main(["explain", script, "ranks=2", limit, *QUICK]) == 2
    message = capsys.readouterr().err
    assert [part for part in said if part not in message] == []
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("changes", "words", "said"),
    [
        ({LAUNCH: "train(0, 4)"}, [], "waits for 4 ranks, and is the only one. Give ranks=4"),
        (
            {
                "dist.init_process_group(": "dict(a=",
                ', "tcp://127.0.0.1:29517"': "",
                "nn.parallel.DistributedDataParallel": "",
            },
            ["ranks=2"],
            "starts no process group",
        ),
        ({LAUNCH: "torch.multiprocessing.spawn(train, (2,), 2)"}, ["ranks=2"], "its own ranks"),
        (
            {
                "320": "24 + 8 * rank",
                "1000):\n": "1000):\n      with model.join():\n",
                "% 2": ">= 0",
            },
            ["ranks=2"],
            "Rank 0 of train.py runs out of batches before the others",
        ),
    ],
)
def test_a_script_and_its_ranks_must_fit(changes, words, said, capsys):
    assert main(["explain", written(changes), *words, *QUICK]) == 2
    assert said in capsys.readouterr().err


class Checked(Exception):
    """In place of the timing."""


NO_SYNC = {"pass": "model.require_backward_grad_sync = bool(index % 2)"}


@pytest.mark.parametrize(
    ("both", "edit", "difference", "sandbox"),
    [
        ({}, NO_SYNC, "", "auto"),
        ({}, {"pass": "model.require_backward_grad_sync = False"}, "the gradient of", "auto"),
        ({}, {"0.01)": "0.01 + 0.01 * rank)"}, "in step 1 on rank 1, the lr of", "redirect"),
        (SHARDED, {"pass": "model.set_requires_gradient_sync(bool(index % 2))"}, "", "auto"),
        (SHARDED, {"pass": "x = x * (1 + rank)"}, "in step 1", "auto"),
        (NOISY, {"manual_seed(rank)": "manual_seed(0)"}, "from torch on several ranks", "redirect"),
    ],
    ids=["no_sync", "never_synced", "one_rank", "sharded", "sharded_differs", "same_noise"],
)
def test_each_ranks_training_is_checked(both, edit, difference, sandbox, monkeypatch):
    def race(job, comparison, checked, *_, **__):
        raise Checked(*checked.likeness.values())

    monkeypatch.setattr(loops, "race", race)
    monkeypatch.setenv("GRADCLOCK_SANDBOX", sandbox)
    with pytest.raises(Checked) as stopped:
        gradclock.compare(written(both), written(both | edit, "new.py"), ranks=2, **BRIEF)
    [like] = stopped.value.args
    assert not like["unchecked"]
    assert (
        difference in like["difference"]
        if difference
        else like["epochs"] and not like["difference"]
    )


def test_ranks_are_an_axis_with_the_efficiency_of_scaling(monkeypatch):
    monkeypatch.setattr("gradclock.host.usable_cores", lambda: 1)
    result = gradclock.run(written(), ranks=[1, 2], out="out", tracking=False, **BRIEF)
    cases = gradclock.load("out").cases
    assert (list(cases.ranks), list(cases.samples_per_call)) == ([1, 2], [16, 32])
    assert "The efficiency of that scaling is" in result.answer
    assert "communication" in set(result.samples.phase)
    assert any("2 ranks of 1 thread each had to share 1 core" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("pasted", "overrides", "variables"),
    [
        ("torchrun --standalone --nproc-per-node 4", ["ranks=4"], {}),
        ("/env/bin/torchrun --nnodes=1 --master_port=29501", ["ranks=1"], {}),
        ("seed=1 python -m torch.distributed.run --nproc_per_node=2", ["seed=1", "ranks=2"], {}),
        (
            "accelerate launch --cpu --num_processes=2 --mixed_precision bf16",
            ["ranks=2"],
            {"ACCELERATE_USE_CPU": "True", "ACCELERATE_MIXED_PRECISION": "bf16"},
        ),
        ("accelerate launch --config_file two.yaml", ["ranks=2"], {"CUDA_VISIBLE_DEVICES": "2,3"}),
    ],
)
def test_a_pasted_launcher(pasted, overrides, variables, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HF_HOME": "."})
    Path("two.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: 2,3\n")
    found = parse(["explain", *pasted.split(), "train.py", "--nnodes", "8", "lr=1"])
    assert (found.paths, found.overrides) == (["train.py"], overrides)
    assert found.direct == {"argv": ["--nnodes", "8", "lr=1"]}
    assert os.environ == {"HF_HOME": ".", **variables}  # noqa: SIM300


@pytest.mark.parametrize(
    ("pasted", "said"),
    [
        ("torchrun --nnodes=2 train.py", "--nnodes=2 cannot be used"),
        ("accelerate launch --use_deepspeed train.py", "--use_deepspeed"),
        ("ranks=2 torchrun train.py", "Both ranks= and torchrun"),
        (f"ranks=2 {CASES}/wasteful/apprentice.py:slow", "ranks= is for a script"),
    ],
)
def test_a_launch_that_cannot_be_followed(pasted, said, capsys):
    assert main(["explain", *pasted.split()]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_nccl_is_explained_and_checked():
    healthy = (CASES / "ranks/balanced.py").read_text()
    Path("train.py").write_text(healthy)
    wait = "        __import__('time').sleep(0.05 * dist.get_rank())\n        loss ="
    Path("slow.py").write_text(healthy.replace("        loss =", wait))
    first = gradclock.explain("slow.py", ranks=2).findings[0]
    assert (first["rank"], first.line) == (1, 30)
    assert not any("rank" in each for each in gradclock.explain("train.py", ranks=2).findings)
    assert gradclock.compare("slow.py", "train.py", ranks=2, budget=120).passed
