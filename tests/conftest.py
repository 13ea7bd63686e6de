import gc
import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DVC_NO_ANALYTICS="1", KINETO_LOG_LEVEL="5")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # threads that spin would starve the other test process
for name in ("MLFLOW_TRACKING_URI", "DVC_ROOT"):
    os.environ.pop(name, None)


def pytest_collection_modifyitems(items):
    """The tests of the whole product take minutes, so they start first."""
    items.sort(key=lambda item: len(item.path.parts))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Or each collection, and each search for modules, would go through all the libraries."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def shared_zygote(tmp_path_factory):
    """No test asserts a speed, so test processes need not wait for each other's locks."""
    from gradclock.runner.workers.processes import zygote

    os.environ["GRADCLOCK_LOCKS"] = str(tmp_path_factory.mktemp("locks"))
    with zygote():
        yield


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    """The check of a script ends after a few updates at each pace, however long they take."""
    from gradclock.runner.training import lockstep
    from gradclock.runner.training.messages import Pace

    most = {Pace.EVERY_STEP: 16, Pace.SKIPPING: 48, Pace.FINISHING: 24}
    monkeypatch.setattr(lockstep, "PACES", {pace: (10, most[pace]) for pace in Pace})


@pytest.fixture
def no_other_modules(monkeypatch):
    """For tests that read a script's code, as every test's module would count as the user's."""
    from gradclock.torch_ext.frames import USER, rank

    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and rank(file) == USER:
            monkeypatch.delitem(sys.modules, name)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_anomaly_enabled(False)


@pytest.fixture(autouse=True)
def tests_hold_no_memory(monkeypatch):
    """Or each census would count what all the collected tests lead to."""
    from gradclock.profiler.memory import census

    plain, root = census._is_users, str(TESTS.parent)
    monkeypatch.setattr(census, "_is_users", lambda m: plain(m) and root not in m.__file__)


@pytest.fixture
def step_clock(monkeypatch):
    """A loop's step takes a second, times the factors for its file's name and its fixes'."""
    from gradclock.runner.scheduler.pool import Copy
    from gradclock.runner.workers.requests import Taken, TakeSteps

    factors, ask = {}, Copy.ask

    def answer(copy, request, extra_s=0):
        if not isinstance(request, TakeSteps):
            return ask(copy, request, extra_s)
        target = copy.planned.target
        names = [target.label, *target.edit.names]
        seconds = (1 + copy.worker.pid % 7 / 1000) * math.prod(factors.get(n, 1) for n in names)
        return Taken([seconds] * request.count, 0, [], {})

    monkeypatch.setattr(Copy, "ask", answer)
    return factors


@pytest.fixture
def only_fixes(monkeypatch):
    """Leaves `explain` and `tune` the fixes that it names, however little they may save."""
    from gradclock.profiler import trials

    def choose(*names):
        def diagnosis(*given, plain=trials.diagnosis):
            found = plain(*given)
            fixes = {n: found.proposals[n]._replace(saves=1) for n in names if n in found.proposals}
            suspects = [each for each in found.suspects if each.fixes and {*each.fixes} <= {*fixes}]
            return found._replace(proposals=fixes, suspects=suspects)

        monkeypatch.setattr(trials, "diagnosis", diagnosis)

    return choose


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Makes this folder a project that has the device `sim`, and the script `train.py` for it."""
    Path("conf/devices").mkdir(parents=True)
    Path("conf/gradclock.yaml").touch()
    shutil.copy(TESTS / "simulated" / "sim.py", "conf/devices")
    shutil.copy(TESTS / "simulated" / "train.py", ".")
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
