"""`run` on a script: its own flags are the axes."""

from pathlib import Path

import pytest

import gradclock
from gradclock.cli import main
from gradclock.report.answers import answer
from gradclock.report.view import View
from gradclock.results.axes import Case
from gradclock.runner import placeholders
from gradclock.runner.scheduler import steps
from support import TINY_MODEL, made_up_run, mlflow_runs, shell, table

SCRIPT = """\
import argparse, time
import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--rate", type=float, default=0.1)
parser.add_argument("--note", default="")
options = parser.parse_args()
assert options.batch_size < 99, "too large"
torch.set_num_threads(1)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), options.rate)
loader = DataLoader(TensorDataset(torch.randn(int(open("size.txt").read()), 3)), options.batch_size)
for epoch in range(6):
    for (x,) in loader:
        time.sleep(0.0005 * len(x))
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
QUICK = "seconds=0.01", "workers=5", "out=out"
BATCH = "--", "--batch-size", "{batch_size}"


@pytest.fixture(autouse=True)
def script():
    Path("train.py").write_text(SCRIPT)
    Path("size.txt").write_text("32")


def test_only_the_three_placeholders_are_replaced():
    case = Case("train.py", batch_size=8, device="cuda:1", args='{"rate": 0.5, "tag": "{device}"}')
    argv = ["-b={batch_size}", "{device}", "{args.rate}/{args.tag}", '{"a": {b}}', "{seed}"]
    filled = ["-b=8", "cuda:1", "0.5/{device}", '{"a": {b}}', "{seed}"]
    assert placeholders.filled(argv, case) == filled


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run train.py batch_size=[2,4]", "have no {batch_size}"),
        ("run -m train.py batch_size=2,4 -- --batch-size 2", "have no {batch_size}"),
        ("run train.py +args.rate=[1,2] -- --rate {args.rat}", "--rate {args.rate}"),
        ("run train.py -- --rate {args.rate}", "'+args.rate=[2,4]'"),
        ("run train.py device=cpu", "have no {device}"),
        ("init mine train.py -- --rate {args.rate}", "has no value"),
        ("init mine train.py seed=1", "Choices: args, batch_size, device"),
    ],
)
def test_an_axis_and_its_placeholder_come_together(words, said, capsys):
    assert main(words.split()) == 2
    assert said in capsys.readouterr().err
    assert not Path("mine").exists()


@pytest.mark.end_to_end
def test_a_list_gives_times_phases_and_curves_and_a_failure_costs_only_its_case():
    assert main(["run", "train.py", "batch_size=[2,8,100]", *QUICK, *BATCH]) == 0
    small, large, failed = table("out/cases.csv")
    assert (failed["status"], "too large" in failed["reason"]) == ("crashed", True)
    for row, size in ((small, 2), (large, 8)):  # the sleep is a least time
        assert float(row["median_s"]) >= 0.0005 * size <= float(row["forward_s"])
        assert float(row["samples_per_s"]) == pytest.approx(size / float(row["median_s"]))
        assert all(float(row[f"{phase}_s"]) > 0 for phase in ("data", "backward", "optimizer"))
    assert "Samples a second for train.py on cpu" in Path("out/report.html").read_text()
    [parent], _ = mlflow_runs("sqlite:///mlflow.db", "train.py")
    assert any(name.startswith("samples_per_s_train.py") for name in parent.data.metrics)


@pytest.mark.parametrize(
    "validation",
    ["model.eval(); list(loader); model.train()", "with torch.no_grad(): list(loader)"],
)
def test_the_samples_of_a_validation_are_not_counted(validation):
    Path("train.py").write_text(f"{SCRIPT}    {validation}\n")
    assert main(["run", "train.py", "batch_size=8", "tracking=off", *QUICK, *BATCH]) == 0
    assert [row["samples_per_call"] for row in table("out/cases.csv")] == ["8"]
    assert "validation" in gradclock.load("out").answer


def test_a_loader_that_is_read_a_batch_ahead_has_its_own_size():
    assert steps.mean_samples([8, 16, 8, 0, 16, 8, 0, 16, 8, 8]) == 8


def test_samples_are_counted_in_any_layout_and_with_no_loader():
    head, _, loop = SCRIPT.partition("for epoch")
    loop = loop.replace("(x,) in loader", "x in batches()").replace("model(x)", "model(x.T)")
    columns = "lambda items: torch.stack([x for (x,) in items], 1)"
    batches = f"batches = lambda: DataLoader(loader.dataset, 8, collate_fn={columns})\n"
    Path("train.py").write_text(f"{head}{batches}for epoch{loop}")
    settings = {"batch_size": 8, "argv": BATCH[1:], "seconds": 0.01, "workers": 5}
    assert list(gradclock.run("train.py", **settings).cases.samples_per_call) == [8]
    accumulating = "for _ in range(3): model(torch.ones(8, 3))"
    loop = loop.replace("batches()", "['a'] * 4").replace("model(x.T)", accumulating)
    Path("train.py").write_text(f"{head}for epoch{loop}")
    answer = gradclock.run("train.py", **settings).answer
    assert "A step of 24 samples" in answer and "could not be counted" in answer
    assert "forward includes making the batch" in answer


@pytest.mark.parametrize(
    ("batches", "passes"),
    [
        ("DataLoader(torch.ones(9, 1, 3))", "1"),
        ("range(9)", "SIZE // 4"),
        ("list(DataLoader(range(40_000), SIZE))", "1"),
    ],
)
def test_a_batch_that_the_dataset_makes_or_the_script_splits_or_reads_early(batches, passes):
    Path("train.py").write_text(
        "import sys, torch; from torch.utils.data import DataLoader\n"
        "SIZE, model = int(sys.argv[-1]), torch.nn.Linear(3, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "while True:\n"
        f"    for _ in {batches}:\n"
        f"        for _ in range({passes}): model(torch.ones(4, 3)).sum().backward()\n"
        "        optimizer.step()\n"
    )
    settings = {"batch_size": [4, 8], "argv": BATCH[1:], "seconds": 0.01, "workers": 5}
    assert list(gradclock.run("train.py", **settings).cases.samples_per_call) == [4, 8]


@pytest.mark.parametrize(
    ("counts", "mean"), [([8, 8, 2], 6), ([0, 8, 0, 0, 0, 8, 0], 2), ([8, 8, 8, 0, 0], 8), ([0], 0)]
)
def test_steps_that_fetch_nothing_count_only_between_others(counts, mean):
    assert steps.mean_samples(counts) == mean


def test_a_script_that_ends_in_its_warm_up_has_a_result_that_opens():
    Path("train.py").write_text(SCRIPT.replace("range(6)", "range(1)").replace("0.0005", "0"))
    gradclock.run("train.py", seconds=1, workers=5, out="out", tracking=False, report=False)
    assert "-1" in {sample["round"] for sample in table("out/samples.csv")}
    assert gradclock.load("out").cases["median_s"][0] > 0


def test_it_says_which_values_train_alike(step_clock):
    argv = ["--rate={args.rate}", "--note={args.note}"]
    args = {"rate": [0.1, 0.2], "note": ["a", "b"]}
    said = gradclock.run("train.py", args=args, argv=argv, seconds=0.01, workers=5).answer
    assert 'With rate=0.1, note="b", it trains as with rate=0.1, note="a"' in said
    assert 'With rate=0.2, note="a"; rate=0.2, note="b", it does not train as' in said


def test_a_multirun_is_answered_as_one(step_clock):
    assert main(["run", "-m", "train.py", "batch_size=2,8", "tracking=off", *QUICK, *BATCH]) == 0
    result = gradclock.load("out")
    assert list(result.cases.job) == [0, 1]
    assert "batch 8 gets through the most samples" in result.answer


def test_a_project_around_a_script_runs_it_where_it_was():
    assert main(["init", "mine", "train.py", "batch_size=[2,8]", *BATCH, "--note=${x}"]) == 0
    Path("mine/conf/gradclock.yaml").write_text("seconds: 0.01\nworkers: 5\ntracking: false\n")
    shell("dvc", "repro", "measure", cwd="mine")
    rows = table("mine/results/my_model/cases.csv")
    assert [(row["batch_size"], row["status"]) for row in rows] == [("2", "ok"), ("8", "ok")]
    assert "../train.py" in Path("mine/dvc.lock").read_text()


def test_a_factorys_file_without_its_name_gets_the_cause(capsys):
    Path("m.py").write_text(TINY_MODEL)
    assert main(["run", "m.py", "tracking=off", *QUICK]) == 1
    assert "name that, as in m.py:build" in capsys.readouterr().out


def swept(*cases, noise=0.0001):
    """From each case's batch size, and its seconds by phase."""
    rows = [
        (phases | {"total": sum(phases.values())}, {"method": "script", "batch_size": size})
        for size, phases in cases
    ]
    return answer(View([made_up_run(rows, noise=noise)])).text


def test_the_answer_names_what_grows_and_calls_a_batch_size_a_change_to_training():
    said = swept((8, {"forward": 1, "optimizer": 1}), (32, {"forward": 4, "optimizer": 1}))
    assert said.startswith("For model on cpu, batch 32 gets through the most samples: 6.4")
    assert "these phases grow: forward from 1.00 s to 4.00 s.\n- Flat: optimizer." in said
    assert "Batch 32 in place of 8 is a change to training" in said


def test_a_phase_that_shrinks_is_not_flat_and_validation_does_not_grow():
    said = swept((8, {"forward": 2, "validation": 1}), (32, {"forward": 1, "validation": 4}))
    assert "no phase clearly grows.\n- Shorter: forward." in said


def test_no_value_wins_by_less_than_the_noise():
    said = swept((8, {"forward": 1}), (32, {"forward": 3.999}), noise=0.002)
    assert said.startswith("For model on cpu, no value clearly gets through the most samples.")
    assert "so no clear difference" in said


def test_a_tiny_lead_whose_interval_leaves_out_1_is_not_called_no_difference():
    said = swept((8, {"forward": 1}), (32, {"forward": 3.96}))
    assert "1.01× the speed of batch 8" in said and "which is too little to count" in said
