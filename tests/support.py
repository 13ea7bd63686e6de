"""Helpers that several test files share."""

import copy
import csv
import math
import os
import random
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import traceback
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from gradclock.commands.handlers import failure_of
from gradclock.methods.catalogue import MethodSpec, find
from gradclock.profiler.charges import Site
from gradclock.profiler.observer import Observer
from gradclock.results.axes import Case
from gradclock.results.outcomes import Role
from gradclock.results.records import Row, Run, Sample
from gradclock.results.stats import summarise
from gradclock.runner.cases import PlannedCase, Sampling, Target
from gradclock.runner.factories.timed import TimedCase
from gradclock.runner.jobs.provenance import method_record
from gradclock.runner.loops.factory import FactoryLoop
from gradclock.runner.loops.steps import Steps
from gradclock.runner.workers.pickling import pickled
from gradclock.runner.workers.requests import Prepare, Slot
from gradclock.sweeps.config import catalogue
from gradclock.torch_ext.switches import Switches

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
EXPECTED = tomllib.loads((CASES / "expected.toml").read_text())
METHODS = catalogue.methods()
QUICK = {"seconds": 0.01, "workers": 5, "threads": 1}
QUICK_WORDS = [f"{key}={value}" for key, value in QUICK.items()]
TINY_MODEL = """\
import torch
from torch import nn


def build(batch_size=4):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    return model, torch.randn(batch_size, 3), torch.randn(batch_size, 2), nn.MSELoss()
"""


def seeds(quick, in_all):
    """`make test` takes the first few."""
    return [pytest.param(s, marks=[pytest.mark.slow] * (s >= quick)) for s in range(in_all)]


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def by_definition(model, loss_fn, inputs, targets):
    """Each sample's gradient by plain autograd. With no `loss_fn`, the inputs are a dict."""
    named, rows = {name: p for name, p in model.named_parameters() if p.requires_grad}, []
    keywords = inputs if isinstance(inputs, dict) else {}
    for i in range(len(next(iter(keywords.values())) if keywords else inputs)):
        alone = {name: t[i : i + 1] for name, t in keywords.items()}
        output = model(**alone) if keywords else model(inputs[i : i + 1])
        loss = loss_fn(output, targets[i : i + 1]) if loss_fn else output["loss"]
        rows.append(torch.autograd.grad(loss, list(named.values()), materialize_grads=True))
    return {name: torch.stack([row[i].to_dense() for row in rows]) for i, name in enumerate(named)}


def finite_product(model, loss_fn, inputs, targets, vector, step=1e-6):
    """A Hessian-vector product from two gradients, for a model in float64."""
    sides = []
    for sign in (1, -1):
        moved = copy.deepcopy(model)
        weights = {name: moved.get_parameter(name) for name in vector}
        for name, p in weights.items():
            p.data += sign * step * vector[name]
        loss = loss_fn(moved(inputs), targets)
        sides.append(torch.autograd.grad(loss, list(weights.values()), materialize_grads=True))
    return {name: (a - b) / (2 * step) for name, a, b in zip(vector, *sides, strict=True)}


def norms_of(gradients):
    return torch.cat([g.reshape(len(g), -1) for g in gradients.values()], 1).norm(dim=1)


def hold_samples(samples, expected, tolerance=1e-9):
    """All that `SampleGradients` can give, against dense gradients."""
    norms = norms_of({name: g.double() for name, g in expected.items()})
    vector = {name: torch.randn_like(g[0]) for name, g in expected.items()}
    weights = torch.randn(len(norms)).to(next(iter(expected.values())))
    total = {name: torch.tensordot(weights, g, 1) for name, g in expected.items()}
    dots = sum((g * vector[name]).reshape(len(g), -1).sum(1) for name, g in expected.items())
    torch.testing.assert_close(
        [samples.dense(), samples.norms(), samples.weighted_sum(weights), samples.dot(vector)],
        [expected, norms, total, dots],
        rtol=tolerance,
        atol=tolerance * float(norms.max()),
        check_dtype=False,
    )


def entry(factory, method="backward", batch_size=8, **axes):
    if isinstance(factory, str):
        source = catalogue.workload("workload", factory).target
    else:
        source = Target("test", pickled=pickled(factory))
    case = Case(source.label, method=method, batch_size=batch_size, **axes)
    return PlannedCase(0, case, source, find(method, METHODS) or MethodSpec(method, method))


@contextmanager
def observed(planned):
    """An observer of a factory that has taken its first step, in this process."""
    observer = Observer(steps := Steps(finds_ends=False), Site("", 0, ""), 0, is_disposable=True)
    observer.factory = FactoryLoop(planned, steps)
    with observer.watching():
        observer.factory.build()
        steps.advance()
        observer.describe()
        yield observer


def attempt(factory, method="backward", **axes):
    """Take a case through both checks and a few turns, in this process."""
    case = entry(factory, method, **axes)
    with tempfile.TemporaryDirectory() as scratch:
        before, switches = dict(os.environ), Switches.read()
        try:
            slot = Slot(case, Role.CASE)
            timed = TimedCase(Prepare(slot, Sampling(), Path(scratch), True, False, False))
            row = timed.prepare(verify=True)
            for _ in range(3):
                times = timed.turn(2, warm=False, tries=1, detail=True)
            timed.finish(verify=True)
        except Exception as error:
            traceback.print_exc()  # pytest shows it if the test fails
            return failure_of(error, case)
        finally:
            switches.apply()
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
    return SimpleNamespace(times=times, **vars(row))


def made_up_run(cases, name="made-up", study="", noise=0.002, machine="test-2c", **meta):
    """A run from `(seconds or {phase: seconds} or None, {column: value})` pairs."""
    generator, rows, samples, groups = random.Random(0), [], [], {}
    controlled = set()
    for number, (seconds, columns) in enumerate(cases):
        axes = vars(Case("model")) | {"first_call_s": 0.01, "peak_bytes": 1000, "allocations": 10}
        row = Row(**axes | {"rel_error": 0.0, "mode": "train"} | columns, case=number)
        key = row.workload, row.device, row.batch_size
        roles = ["case"] + ["control"] * (row.ok and key not in controlled)
        controlled.update([key] * row.ok)
        row.group, row.samples_per_call = (
            groups.setdefault(key, len(groups)),
            row.samples_per_call or row.batch_size,
        )
        rows.append(row)
        phases = seconds if isinstance(seconds, dict) else {"total": seconds} if seconds else {}
        samples += [
            Sample(
                0, number, phase, worker, turn, 1, value * math.exp(generator.gauss(0, noise)), role
            )
            for role in roles
            for phase, value in phases.items()
            for worker in range(5)
            for turn in range(4)
        ]
    methods = {
        row.method: METHODS.get(row.method) or MethodSpec(row.method, row.method) for row in rows
    }
    defaults = {
        "id": f"{name}-{machine}",
        "kind": "run",
        "job": 0,
        "command": "gradclock run",
        "name": name,
        "study": study,
        "question": "",
        "started": "2026-01-01T00:00:00+00:00",
        "config": {},
        "machine": {
            "id": machine,
            "cpu": machine,
            "cores": 2,
            "memory_gib": 8,
            "system": "Linux",
            "gpus": [],
            "versions": {"torch": "2.13"},
        },
        "libraries": {"gradclock": "0.1.0"},
        "git": None,
        "complete": True,
        "joint_ratios": True,
        "workloads": {
            row.workload: {
                "loss": "loss_fn(model(inputs), targets)",
                "lone_input": True,
                "switches": {},
            }
            for row in rows
        },
        "methods": {name: method_record(method) for name, method in methods.items()},
        "variables": {},
        "load": 0.0,
        "warnings": summarise(rows, samples),
    }
    return Run(defaults | meta, rows, samples)


def environment(**extra):
    """That of an activated virtual environment."""
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    return os.environ | {"PATH": path} | extra


def shell(*words, cwd=None, code=0, **extra):
    done = subprocess.run(words, cwd=cwd, env=environment(**extra), capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def start(*words, **extra):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    with open("output.log", "a") as log:
        return subprocess.Popen(words, env=environment(**extra), stdout=log, stderr=log)


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def mlflow_server(store="sqlite:///server.db"):
    """A real server on loopback. Yields its address."""
    address = f"http://127.0.0.1:{(port := free_port())}"
    words = "server", "--workers", "1", "--port", str(port), "--backend-store-uri", store
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    server = psutil.Process(start(sys.executable, "-m", "mlflow", *words, **quiet).pid)

    def answers():
        with suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=2):
            return True

    try:
        wait_until(answers)
        yield address
    finally:
        for process in [*server.children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def mlflow_runs(uri, experiment):
    """(parents, children)"""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    children = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    return [run for run in runs if run not in children], children
