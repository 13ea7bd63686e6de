"""What `run.json` records of a job's circumstances, and what decides whether it may resume."""

import hashlib
import os
import re
import subprocess
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from gradclock import plugins
from gradclock.methods.catalogue import MethodSpec
from gradclock.results.run_record import Commit, MethodRecord, RunRecord
from gradclock.runner.plan import Plan
from gradclock.runner.workers import heap
from gradclock.runner.workers.processes import worker_environment
from gradclock.version import __version__

_LIBRARIES = "numpy scipy hydra-core opacus backpack-for-pytorch jax transformers triton"
_LIBRARIES += " curvlinops-for-pytorch"
_SPEED_VARIABLES = re.compile(
    r"(MALLOC|G?OMP|MKL|ONEDNN|DNNL|KMP|XLA|PYTORCH|TORCHINDUCTOR|TORCH_(CUDNN|BLAS|ALLOW)|CUDA|CUBLAS(LT)?"
    r"|CUDNN)_|NVIDIA_TF32_OVERRIDE|LD_PRELOAD"
)


def libraries() -> dict[str, str]:
    found = {"gradclock": __version__}
    for name in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _variables(plan: Plan) -> dict[str, str]:
    """Of a path, only its last part."""
    is_script = all(planned.target.is_script for planned in plan.cases)
    fixed = {} if is_script else {name: str(size) for name, size in heap.THRESHOLDS.items()}
    variables = sorted((fixed | worker_environment()).items())
    return {k: Path(v).name if "/" in v else v for k, v in variables if _SPEED_VARIABLES.match(k)}


def _git() -> Commit | None:
    def ask(*words: str) -> str:
        return subprocess.run(
            ["git", "--no-optional-locks", *words], capture_output=True, check=True
        ).stdout.decode(errors="replace")

    try:
        paths = ":/", ":!dvc.lock", ":!summary/*.json"  # DVC itself rewrites those
        changes = ask("status", "--porcelain", "--untracked-files=no", "--", *paths)
        return {"commit": ask("rev-parse", "HEAD").strip(), "dirty": bool(changes)}
    except (OSError, subprocess.CalledProcessError):
        return None


def fingerprint(plan: Plan) -> str:
    facts = (
        plan.comparisons,
        plan.settings.sampling,
        plan.inventory.machine,
        list(plan.code.values()),
        libraries(),
        _variables(plan),
    )
    text = repr(facts)
    for _, copy in filter(None, (planned.target.tree for planned in plan.cases)):
        text = text.replace(copy, "")  # a revision is copied to a new folder each time
    digest = hashlib.sha256(text.encode())
    package = Path(__file__).parents[2]
    ours = [p for p in sorted(package.rglob("*.py")) if not p.is_relative_to(package / "report")]
    added = [*plugins.files("quantities").values(), *plugins.files("devices").values()]
    for path in dict.fromkeys(ours + added):
        digest.update(path.read_bytes())
    for pickled in sorted({planned.target.pickled for planned in plan.cases}):
        digest.update(pickled)
    return digest.hexdigest()


def method_record(m: MethodSpec) -> MethodRecord:
    return MethodRecord(
        base=m.base, own=m.is_own, compiled=m.compiles, captured=m.graph, usage=m.usage
    )


def describe(plan: Plan, kind: str, job: int, command: str) -> RunRecord:
    return RunRecord(
        id=uuid.uuid4().hex,
        kind=kind,
        job=job,
        command=command,
        name=plan.settings.name,
        study=plan.settings.study,
        question=plan.settings.question,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        config=plan.settings.config,
        machine=plan.inventory.machine,
        libraries=libraries(),
        git=_git(),
        variables=_variables(plan),
        load=round(os.getloadavg()[0], 2),
        workloads={label: info.record for label, info in plan.workloads.items()},
        methods={planned.method.name: method_record(planned.method) for planned in plan.cases},
        warnings=[],
        complete=False,
        joint_ratios=True,
    )
