"""Which edits keep a run from resuming."""

from pathlib import Path

import pytest

from gradclock.runner.code import Edited, require_unchanged
from gradclock.runner.jobs.provenance import fingerprint
from gradclock.runner.workers.processes import zygote
from gradclock.sweeps.config import compose, settings
from gradclock.sweeps.config.plan import Planner
from support import TINY_MODEL


def plan(*workloads, **more):
    config = compose.job_values(compose.compose([])) | {"workload": list(workloads)} | more
    with zygote() as parent:
        return Planner(parent).plan(settings.read(config))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def names(code):
    return {str(Path(file).relative_to(Path.cwd())) for file in code}


def test_the_code_includes_late_imports_and_an_added_methods():
    write(
        {
            "m.py": TINY_MODEL + "def later():\n    from ops import kernel\n",
            "ops/__init__.py": "",
            "ops/kernel.py": "from . import deep",
            "ops/deep.py": "",
            "ops/unused.py": "",
            "conf/gradclock.yaml": "",
            "conf/method/mine.yaml": "target: mine.py:make\nquantities: [gradient]",
            "mine.py": "import gradclock, helper, torch",
            "helper.py": "",
        }
    )
    expected = {"m.py", "ops/__init__.py", "ops/kernel.py", "ops/deep.py", "mine.py", "helper.py"}
    assert names(plan("m.py:build", method="mine").code) == expected


def test_the_code_includes_an_installed_factory_and_a_removal_is_a_change(monkeypatch):
    write({"site-packages/installed.py": TINY_MODEL})
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    code = plan("installed:build").code
    assert names(code) == {"site-packages/installed.py"}
    Path("site-packages/installed.py").unlink()
    with pytest.raises(Edited, match="installed.py changed"):
        require_unchanged(code)


def test_two_files_that_swap_their_contents_are_other_code():
    texts, found = [TINY_MODEL, TINY_MODEL.replace("Tanh", "ReLU")], []
    for a, b in (texts, texts, texts[::-1]):
        write({"a.py": a, "b.py": b})
        found.append(fingerprint(plan("a.py:build", "b.py:build")))
    assert found[0] == found[1] != found[2]
