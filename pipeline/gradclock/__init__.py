"""Which way of computing a PyTorch gradient is fastest, whether it is right, and why it is slow."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "BadInput": "errors",
    "Unsupported": "errors",
    "ScalarReadError": "workloads.reads",
    "forbid_scalar_reads": "workloads.reads",
    "Workload": "workloads.contract",
    "Result": "api",
    "compare": "api",
    "explain": "api",
    "load": "api",
    "run": "api",
    "arrange": "functions",
    "gradient": "functions",
    "input_gradient": "functions",
    "per_sample": "functions",
    "per_sample_norm": "functions",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradclock' has no attribute {name!r}")
    return getattr(import_module(f"gradclock.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
