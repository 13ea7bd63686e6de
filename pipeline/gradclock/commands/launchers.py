"""What the flags of a pasted `torchrun` or `accelerate launch` come to."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gradclock import host
from gradclock.errors import BadInput

_OTHER_MACHINES = (
    "gradclock starts ranks on this machine alone. Leave that out, or put gradclock.observe() "
    "around some steps of the job."
)
_ACCELERATES_VARIABLES = {
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "dynamo_backend": "ACCELERATE_DYNAMO_BACKEND",
    "num_cpu_threads_per_process": "OMP_NUM_THREADS",
    "gpu_ids": "CUDA_VISIBLE_DEVICES",
    "use_cpu": "ACCELERATE_USE_CPU",
}


class Launch(NamedTuple):
    ranks: str
    command: list[str]  # what would follow `python`
    variables: dict[str, str]


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str) -> None:
        super().__init__(name, add_help=False, argument_default=argparse.SUPPRESS)
        self.add_argument("-m", "--module", action="store_true")
        self.add_argument("script")
        self.add_argument("theirs", nargs=argparse.REMAINDER)

    def flags(self, names: str, **more: Any) -> None:
        for name in names.split():
            self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **more)

    def error(self, message: str) -> NoReturn:
        raise BadInput(
            f"gradclock cannot follow this {self.prog} command: {message}. Leave that out, or put "
            "gradclock.observe() around some steps of the job."
        )

    def read(self, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        given = vars(self.parse_args(words))
        script = [*["-m"] * given.get("module", False), given["script"]]
        return given, script + list(words[len(words) - len(given.get("theirs", ())) :])


def _gpus() -> int:
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout or 0)


def torchrun(words: Sequence[str]) -> Launch:
    """Where the ranks meet and what they log is for us to say."""
    parser = _Parser("torchrun")
    parser.flags("nproc_per_node nnodes node_rank master_addr master_port local_addr max_restarts")
    parser.flags("rdzv_backend rdzv_endpoint rdzv_id rdzv_conf monitor_interval start_method role")
    parser.flags("log_dir redirects tee local_ranks_filter")
    parser.flags("standalone use_env", action="store_true")
    given, command = parser.read(words)
    if given.get("nnodes", "1").partition(":")[0] != "1":
        raise BadInput(f"--nnodes={given['nnodes']} cannot be used: {_OTHER_MACHINES}")
    ranks = given.get("nproc_per_node", "1")
    if ranks in ("auto", "gpu", "cpu"):
        ranks = (ranks != "cpu" and _gpus()) or (ranks != "gpu" and host.usable_cores()) or 0
    return Launch(str(ranks), command, {})


def _accelerates_config(file: str | None) -> dict[str, Any]:
    import yaml

    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    default = Path(os.environ.get("HF_HOME", cache), "accelerate/default_config.yaml").expanduser()
    if not (file or default.is_file()):
        return {}
    try:
        return dict(yaml.safe_load(Path(file or default).read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        raise BadInput(f"{file or default} is no config of Accelerate's. Check the path.") from None


def accelerate(words: Sequence[str]) -> Launch:
    parser = _Parser("accelerate launch")
    parser.flags("config_file num_processes num_machines machine_rank main_process_ip rdzv_backend")
    parser.flags("main_process_port mixed_precision gradient_accumulation_steps dynamo_backend")
    parser.flags("num_cpu_threads_per_process gpu_ids")
    parser.flags("multi_gpu same_network quiet debug", action="store_true")
    parser.flags("cpu", action="store_true", dest="use_cpu")
    typed, command = parser.read(words)
    given = _accelerates_config(typed.get("config_file")) | typed
    if str(given.get("num_machines", 1)) != "1":
        raise BadInput(f"num_machines={given['num_machines']} cannot be used: {_OTHER_MACHINES}")
    if (kind := str(given.get("distributed_type") or "NO")) != "NO" and "MULTI_" not in kind:
        parser.error(f"its config has distributed_type {kind}")
    given |= given.get("dynamo_config") or {}
    variables = {
        name: str(value)
        for key, name in _ACCELERATES_VARIABLES.items()
        if (value := given.get(key)) and value != "all"
    }
    ranks = given.get("num_processes") or (not given.get("use_cpu") and _gpus()) or 1
    return Launch(str(ranks), command, variables)
