"""Files survive each way of writing, and the script reads back what it wrote."""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import gradclock
from gradclock.runner.scratch import scratch_folder

# Runs train.py in the sandbox alone, which takes no time as it needs no torch.
GUARDED = """
import ctypes, os, runpy, sys
import concurrent.futures.process, multiprocessing.popen_fork, pkgutil, subprocess
from pathlib import Path
from gradclock.runner import sandbox
from gradclock.runner.scratch import scratch_folder

def missing(folders): raise OSError

if "nobody" in sys.argv and os.getuid() == 0:
    os.setgroups([]); os.setgid(65534); os.setuid(65534)
    sandbox.linux.call("prctl", 4, 1)  # as after a login, the process may inspect itself
if "no Landlock" in sys.argv:
    sandbox.landlock.allow_writing_only = missing
with scratch_folder() as scratch:
    if not os.fork():
        sandbox.protect(scratch / "script", "train.py", [])
        print("overlay" if (scratch / "script/mounts").exists() else "redirect", flush=True)
        try:
            runpy.run_path("train.py", run_name="__main__")
        except BaseException as error:
            print(repr(error), flush=True)
        try:
            sandbox.require_nothing_refused()
        except Exception as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""
LOOP = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range({steps}):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
WAYS = """
import atexit, bz2, glob, gzip, logging, os, shutil, sqlite3, tarfile, tempfile, zipfile
from pathlib import Path
import numpy as np, torch

def read(name): return Path(name).read_text()

assert read("a") == "old"
open("a", "w").write("new"); assert read("a") == "new" == read(os.path.abspath("link"))
open("b", "a").write("er"); assert read("b") == "older"
open("c", "r+").write("b"); assert read("c") == "bld"
os.write(os.open("d", os.O_WRONLY | os.O_TRUNC), b"x"); assert read("d") == "x"
os.truncate("e", 1); assert os.path.getsize("e") == 1
os.remove("f"); assert not os.path.exists("f") and "f" not in os.listdir()
os.replace("g", "h"); assert read("h") == "old" and not Path("g").exists()
torch.save(torch.ones(1), "i"); assert torch.load("i") == 1 == torch.load("i", mmap=True)
torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save("j"); torch.jit.load("j")
np.save(open("k", "wb"), np.ones(1)); assert np.load("k") == 1
np.memmap("l", "u1", "r+")[:] = 0
gzip.open("m", "wb").close(); bz2.open("n", "wb").close(); tarfile.open("o", "w").close()
zipfile.ZipFile("p", "w").close(); logging.FileHandler("q", "w")
shutil.copy2("a", "r"); assert read("r") == "new"
with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft: draft.write("draft")
os.replace(draft.name, "s"); assert read("s") == "draft"
with tempfile.NamedTemporaryFile("w", delete=False) as draft: draft.write("moved")
shutil.move(draft.name, "t"); assert read("t") == "moved"
os.link("u", "hard"); open("hard", "w").close(); assert read("u") == ""
os.chmod("v", 0o600); atexit.register(os.remove, "w")
Path("to_x").write_text("through"); assert read("x") == "through"
with sqlite3.connect("data.db") as db: db.execute("drop table kept")

os.makedirs("runs/3/deep"); Path("runs/3/deep/weights").write_text("3")
assert sorted(glob.glob("runs/*")) == ["runs/1", "runs/2", "runs/3"]
log = open("runs/2/weights", "a", buffering=1)
shutil.rmtree("runs/1"); os.rename(b"runs/2", b"runs/best")
print(file=log); assert read("runs/best/weights") == "old\\n"
assert [e.stat().st_size for e in os.scandir() if e.name == "b"] == [5]; shutil.disk_usage("runs/3")
assert {str(p.parent) for p in Path("runs").rglob("weights")} == {"runs/3/deep", "runs/best"}
os.mkdir("runs/1"); assert os.listdir("runs/1") == []
os.symlink("3/deep", "runs/last"); assert read("runs/last/weights") == "3"
os.symlink("3/deep", "runs/next"); os.replace("runs/next", "runs/last")
shutil.copytree("runs", "copy", symlinks=True); assert read("copy/last/weights") == "3"
os.chdir("runs/3"); Path("../../y").write_text("up"); assert read("../../z") == "old"
os.chdir("../..")
np.savetxt("z", [7]); assert np.loadtxt("z") == 7
Path("written.py").write_text("x = 1"); import written
"""
LIBRARIES = {
    "safetensors": """
from safetensors.torch import load_file, save_file
save_file({"w": torch.ones(1)}, "a"); assert load_file("a")["w"] == 1
""",
    "pyarrow": """
import pandas, pyarrow.parquet
pandas.DataFrame({"x": [3]}).to_parquet("b"); assert pandas.read_parquet("b").x[0] == 3
pyarrow.parquet.write_table(pyarrow.parquet.read_table("b"), "c"); pandas.read_parquet("c")
""",
    "h5py": """
import h5py
with h5py.File("d", "w") as file: file["x"] = 4
with h5py.File("d", mode="a") as file: file["y"] = 5
with h5py.File("d") as file: assert list(file) == ["x", "y"]
""",
    "datasets": """
import datasets
datasets.Dataset.from_dict({"x": [1]}).save_to_disk("rows")
assert datasets.load_from_disk("rows").map(lambda row: {"y": 2})[0] == {"x": 1, "y": 2}
""",
    "joblib": """
import joblib, pathlib
joblib.Parallel(2)(joblib.delayed(pathlib.Path(name).write_text)("new") for name in "ef")
assert open("f").read() == "new"
""",
}
CHILDREN = """
import multiprocessing, os
from pathlib import Path

def work(name):
    assert Path("a").read_text() == "parent" and not os.path.exists("b")
    Path(name).write_text("child")
    os.remove("c")

if __name__ == "__main__":
    Path("a").write_text("parent"); os.remove("b")
    (child := multiprocessing.get_context({method!r}).Process(target=work, args="d")).start()
    child.join()
    assert Path("d").read_text() == "child" and "c" not in os.listdir()
    os.system("mkdir -p runs/new/deep"); Path("runs/new/deep/log").write_text("")
"""
NATIVE = {
    "os.system('rm -rf runs')": ("not os.path.exists('runs')", "rm tried to write"),
    "os.system('echo new > b')": ("open('b').read() == 'new\\n'", "tried to write"),
    "os.system('mv c d')": ("not os.path.exists('c')", "mv tried to write"),
    "os.system('chmod 0 e')": ("not os.stat('e').st_mode & 0o777", "chmod tried to write"),
    "ctypes.CDLL(None).fopen(b'link', b'w')": ("not open('a').read()", "tried to write"),
    "open('f', 'w').close()": ("not os.popen('cat f').read()", "cat tried to read"),
    "os.remove('g')": ("os.system('test -f g')", "sh tried to read"),
    "os.remove('runs/1/weights')": ("not os.popen('ls runs/1').read()", "ls tried to read"),
}


def snapshot():
    paths = sorted(path for path in Path().rglob("*") if path.name != "train.py")
    return [
        (p, p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns, p.stat().st_mode)) for p in paths
    ]


@pytest.fixture(autouse=True)
def precious():
    for name in [*"abcdefghijklmnopqrstuvwxyz", "runs/1/weights", "runs/2/weights"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("old")
    Path("link").symlink_to("a")
    Path("to_x").symlink_to(Path("x").absolute())
    with sqlite3.connect("data.db") as database:
        database.execute("create table kept (x)")
    before = snapshot()
    yield
    assert snapshot() == before


@pytest.fixture(params=["auto", "redirect"])
def way(request, monkeypatch):
    monkeypatch.setenv("GRADCLOCK_SANDBOX", request.param)


def explain(code, steps=8):
    Path("train.py").write_text(code + LOOP.format(steps=steps))
    return gradclock.explain("train.py")


def guarded(code, *options):
    """The way that the sandbox took, and what went wrong in it."""
    Path("train.py").write_text(code)
    done = subprocess.run([sys.executable, "-c", GUARDED, *options], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.stdout.partition("\n")[::2]


@pytest.mark.end_to_end
def test_each_way_that_python_and_its_libraries_write(way, monkeypatch):
    for name in ("TORCH_HOME", "HF_HOME", "HF_DATASETS_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(Path("runs").absolute()))
    assert explain(WAYS + "".join(c for name, c in LIBRARIES.items() if find_spec(name))).lines


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_script_and_its_children_see_each_others_files(way, method):
    assert guarded(CHILDREN.format(method=method), "no Landlock")[1] == ""


@pytest.mark.parametrize("change", NATIVE)
def test_native_code_is_overlaid_or_else_refused_by_name(way, change):
    seen, refusal = NATIVE[change]
    taken, said = guarded(f"import ctypes, os\n{change}\nassert {seen}", "no Landlock")
    assert said == "" if taken == "overlay" else refusal in said


def test_a_refusal_ends_the_command_though_the_script_goes_on(monkeypatch):
    monkeypatch.setenv("GRADCLOCK_SANDBOX", "redirect")
    with pytest.raises(gradclock.BadInput, match="rm tried to write .*/a, and was stopped"):
        explain("import os; os.system('rm a')")


def test_an_ordinary_user(way, monkeypatch):
    """The project lies below somebody else's folder, as on a cluster."""
    with tempfile.TemporaryDirectory(dir="/tmp") as shared, monkeypatch.context() as patch:
        Path(shared).chmod(0o755)
        (project := Path(shared, "a, b: c")).mkdir()
        patch.chdir(project)
        patch.setenv("TMPDIR", "/tmp")
        for name in "abc":
            Path(name).write_text("old")
        for path in (project, *project.iterdir()) if os.getuid() == 0 else ():
            os.chown(path, 65534, 65534)
        before = snapshot()
        code = CHILDREN.format(method="fork").replace('os.system("mkdir -p ', 'os.makedirs("')
        assert guarded(code, "nobody")[1] == ""
        assert snapshot() == before


def test_a_file_in_shared_memory(way):
    with tempfile.NamedTemporaryFile("w+", dir="/dev/shm") as file:
        print("old", file=file, flush=True)
        guarded(f"import os; os.system('echo new > {file.name}'); os.remove({file.name!r})")
        assert Path(file.name).read_text() == "old\n"


def test_shared_memory_that_the_script_leaves_is_removed(way):
    before = set(Path("/dev/shm").glob("psm_*"))
    explain("from multiprocessing.shared_memory import SharedMemory as S; kept = S(None, True, 8)")
    assert set(Path("/dev/shm").glob("psm_*")) <= before


def test_what_was_put_in_the_temporary_folder_is_found(way, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("staged")))
    (temporary / "rows").write_text("old")
    code = "import os, pathlib; rows = pathlib.Path(os.environ['TMPDIR'], 'rows')\n"
    assert guarded(code + "assert rows.read_text() == 'old'; rows.write_text('new')")[1] == ""
    assert (temporary / "rows").read_text() == "old"


def test_a_mapped_file_is_not_updated_behind_its_reader(way):
    code = "import mmap; file = open('a'); seen = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)"
    assert "open already" in guarded(code + "\nopen('a', 'r+')")[1]


def test_a_finally_block_of_a_script_that_fails():
    with pytest.raises(gradclock.BadInput, match="ZeroDivisionError"):
        explain("try: 1 / 0\nfinally: open('a', 'w')")


def test_a_huge_file_is_not_copied(way, tmp_path_factory):
    with open(tmp_path_factory.mktemp("data") / "huge", "wb") as file:
        file.truncate(2 << 30)
    assert "Open it read-only" in guarded(f"open({file.name!r}, 'r+')")[1]
    os.remove(file.name)


def test_trackers_stay_offline_whatever_address_the_script_sets():
    code = "import os; os.environ['MLFLOW_TRACKING_URI'] = 'sqlite:///data.db'\nimport mlflow\n"
    check = "assert os.environ['GRADCLOCK_SANDBOX_FOLDER'] in mlflow.get_tracking_uri()\n"
    code += check + "mlflow.set_tracking_uri('sqlite:///data.db')\n" + check
    assert guarded(code + "assert os.environ['COMET_AUTO_LOG_DISABLE'] == '1'")[1] == ""


def test_a_killed_runs_scratch_folder_is_removed_and_no_other(tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    (theirs := temporary / "gradclock-notes").mkdir()
    code = "import os, sys; from gradclock.runner.scratch import scratch_folder\n"
    code += "with scratch_folder() as s: (s / 'link').symlink_to(os.getcwd()); os._exit(0)"
    with scratch_folder() as in_use:
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(temporary)})
        assert len(list(temporary.iterdir())) == 3
        with scratch_folder() as new:
            assert set(temporary.iterdir()) == {theirs, in_use, new}


def test_when_we_are_killed_nothing_is_written_and_no_process_is_left(tmp_path_factory):
    code = "import subprocess, time\nopen('a', 'w')\n"
    code += "try: subprocess.run(['sleep', '600'])\nfinally: open('b', 'w')"
    Path("train.py").write_text(code)
    words = ["explain", "train.py", f"out={tmp_path_factory.mktemp('out')}"]
    ours = psutil.Process(subprocess.Popen([sys.executable, "-m", "gradclock", *words]).pid)
    while not any(child.name() == "sleep" for child in ours.children(recursive=True)):
        assert ours.status() != psutil.STATUS_ZOMBIE
        time.sleep(0.1)
    children = ours.children(recursive=True)
    ours.kill()
    _, alive = psutil.wait_procs(children, 20)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
