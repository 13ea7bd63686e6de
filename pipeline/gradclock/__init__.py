"""Which way of computing a PyTorch gradient is fastest, whether it is right, and why it is slow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors. At run time each name is imported when it is first used.
    from gradclock.api import Result, compare, explain, load, run
    from gradclock.errors import BadInput, Unsupported
    from gradclock.functions import arrange, gradient, input_gradient, per_sample, per_sample_norm
    from gradclock.workloads.contract import Workload
    from gradclock.workloads.reads import ScalarReadError, forbid_scalar_reads

__version__ = "0.1.0"

_HOMES = {
    "api": ("Result", "compare", "explain", "load", "run"),
    "errors": ("BadInput", "Unsupported"),
    "functions": ("arrange", "gradient", "input_gradient", "per_sample", "per_sample_norm"),
    "workloads.contract": ("Workload",),
    "workloads.reads": ("ScalarReadError", "forbid_scalar_reads"),
}
__all__ = [
    "BadInput", "Result", "ScalarReadError", "Unsupported", "Workload", "arrange", "compare",
    "explain", "forbid_scalar_reads", "gradient", "input_gradient", "load", "per_sample",
    "per_sample_norm", "run",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home in (home for home, names in _HOMES.items() if name in names):
        return vars(import_module(f"gradclock.{home}"))[name]
    raise AttributeError(f"module 'gradclock' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
