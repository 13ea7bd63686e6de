"""What `run.json` records of a job's circumstances, and what decides whether it may resume."""

import hashlib
import os
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import gradclock
from gradclock.config.plan import Plan
from gradclock.measure.processes import worker_environment

_LIBRARIES = [
    "numpy",
    "scipy",
    "hydra-core",
    "opacus",
    "backpack-for-pytorch",
    "jax",
    "transformers",
    "triton",
]
_SPEED_VARIABLES = (
    "MALLOC_",
    "OMP_",
    "MKL_",
    "ONEDNN_",
    "DNNL_",
    "GOMP_",
    "KMP_",
    "XLA_",
    "PYTORCH_",
)


def libraries() -> dict[str, str]:
    found = {"gradclock": gradclock.__version__}
    for name in _LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _variables() -> dict[str, str]:
    environment = worker_environment()
    found = {k: v for k, v in sorted(environment.items()) if k.startswith(_SPEED_VARIABLES)}
    if preloaded := environment.get("LD_PRELOAD"):
        found["LD_PRELOAD"] = Path(preloaded).name
    return found


def _git() -> dict[str, Any] | None:
    def ask(*words: str) -> str:
        return subprocess.run(["git", *words], capture_output=True, check=True).stdout.decode(
            errors="replace"
        )

    try:
        changes = ask("status", "--porcelain", "--untracked-files=no", "--", ":/", ":!dvc.lock")
        return {"commit": ask("rev-parse", "HEAD").strip(), "dirty": bool(changes)}
    except (OSError, subprocess.CalledProcessError):
        return None


def fingerprint(plan: Plan) -> str:
    facts = (
        plan.comparisons,
        plan.settings.sampling,
        plan.machine,
        list(plan.code.values()),
        libraries(),
        _variables(),
    )
    digest = hashlib.sha256(repr(facts).encode())
    package = Path(gradclock.__file__).parent
    ours = [p for p in sorted(package.rglob("*.py")) if not p.is_relative_to(package / "report")]
    for path in ours:
        digest.update(path.read_bytes())
    for pickled in sorted({entry.source.pickled for entry in plan.entries}):
        digest.update(pickled)
    return digest.hexdigest()


def describe(plan: Plan) -> dict[str, Any]:
    settings = plan.settings
    methods = {entry.method.name: entry.method for entry in plan.entries}
    return {
        "name": settings.name,
        "study": settings.study,
        "question": settings.question,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "config": settings.config,
        "machine": plan.machine,
        "libraries": libraries(),
        "git": _git(),
        "variables": _variables(),
        "load": round(os.getloadavg()[0], 2),
        "workloads": {
            label: {
                "loss": probe.loss,
                "lone_input": probe.lone_input,
                "item": probe.item,
                "switches": probe.switches,
            }
            for label, probe in plan.probes.items()
        },
        "methods": {
            name: {
                "base": m.base,
                "own": not m.target,
                "compiled": m.compile,
                "captured": m.graph,
                "usage": m.usage,
            }
            for name, m in methods.items()
        },
    }
