"""`compare rev=`, in a repository that must come out as it went in."""

import json
from pathlib import Path

import pytest

import gradclock
from gradclock.cli import main
from support import QUICK, QUICK_WORDS, shell

MODEL = """\
from pathlib import Path
import torch
from layers import POWER

def build(batch_size=4):
    scale = float(Path("scale.txt").read_text())
    scale *= float((Path(__file__).parent / "data/one").read_text())
    x = torch.randn(batch_size, 3)
    return torch.nn.Linear(3, 1), x, None, lambda out, _: scale * (out**POWER).sum()
"""
TRAIN = """\
import torch
from model import build

model, x, _, loss_fn = build()
optimizer = torch.optim.SGD(model.parameters(), 0.001)
while True:
    optimizer.zero_grad()
    loss_fn(model(x), None).backward()
    optimizer.step()
    open("data/one", "w").write("1.0")
"""
LENIENT = QUICK | {"max_slowdown": "1e6%"}


def git(*words):
    return shell("git", "-c", "user.name=test", "-c", "user.email=t@example.org", *words).stdout


@pytest.fixture(autouse=True)
def repository(isolated, monkeypatch):
    Path("repo/lib").mkdir(parents=True)
    monkeypatch.chdir("repo")
    monkeypatch.syspath_prepend(Path("lib").resolve())  # as an editable install would
    Path("data").mkdir()
    texts = {"model.py": MODEL, "train.py": TRAIN, "lib/layers.py": "POWER = 2\n", "scale.txt": "1"}
    for name, text in (texts | {".gitignore": "/data\n", "data/one": "1"}).items():
        Path(name).write_text(text)
    git("init", "-qb", "main")
    git("add", ".")
    git("commit", "-qm", "First")


def state():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_revision_against_the_working_tree_touches_nothing_and_writes_a_summary():
    Path("model.py").write_text(MODEL + "# staged\n")
    git("add", "model.py")
    Path("model.py").write_text(MODEL + "# not staged\n")
    before, words = state(), [*QUICK_WORDS, "max_slowdown=1e6%", "tracking=off", "report=off"]
    assert main(["compare", "model.py:build", "rev=HEAD~0", "out=../out", *words]) == 0
    assert state() == before
    summary, commit = Path("../out/summary.md").read_text(), git("rev-parse", "HEAD")
    assert "**Passed: the gradient is the same" in summary and commit[:10] in summary
    imports = json.loads(Path("../out/run.json").read_text())["imports"]
    assert list(imports.values()) == [["lib/layers.py", "model.py"]] * 2


@pytest.mark.parametrize(("name", "text"), [("lib/layers.py", "POWER = 4\n"), ("scale.txt", "2")])
def test_the_old_side_sees_only_old_files(name, text):
    Path(name).write_text(text)
    result = gradclock.compare("model.py:build", rev="main", **LENIENT)
    assert not result.passed and result.cases.status[1] == "wrong"


def test_source_that_is_not_yet_added_stays_out_and_data_in_a_new_folder_is_shared():
    Path("lib/layers.py").unlink()
    Path("lib/layers").mkdir()
    Path("lib/layers/__init__.py").write_text("POWER = 4\n")
    Path("data/.keep").touch()
    Path(".gitignore").write_text("/data/one\n")
    git("add", "data/.keep")
    result = gradclock.compare("model.py:build", rev="main", **LENIENT)
    assert result.cases.status[1] == "wrong"


def test_two_revisions_of_a_script():
    Path("lib/layers.py").write_text("POWER = 4\n")
    git("commit", "-qam", "Second")
    Path("lib/layers.py").write_text("raise SystemExit('the working tree')\n")
    before = state()
    result = gradclock.compare("train.py", rev=["HEAD^", "HEAD"], seconds=0.01, workers=5)
    assert list(result.cases.workload) == ["train.py at HEAD^", "train.py at HEAD"]
    assert result.cases.status[1] == "wrong" and state() == before


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("compare model.py:build rev=mian", "rev=mian is no revision"),
        ("compare model.py:build rev=--all", "rev=--all is no revision"),
        ("compare model.py:build rev=[a,b,c]", "Write rev=main"),
        ("compare new.py:build rev=main", "rev=main has no new.py"),
        ("run model.py:build rev=main", "rev= is for `gradclock compare`"),
    ],
)
def test_what_cannot_be_compared_is_named(line, said, capsys):
    Path("new.py").write_text(MODEL)
    assert main(line.split()) == 2
    assert said in capsys.readouterr().err
