"""Which way of computing a PyTorch gradient is fastest, whether it is right, and why it is slow."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradclock.version import __version__ as __version__

if TYPE_CHECKING:  # for editors. At run time each name is imported when it is first used.
    from gradclock.api import Result, compare, explain, load, run, tune
    from gradclock.errors import BadInput, Unsupported
    from gradclock.functions import (
        arrange,
        clipped_sum,
        gradient,
        hvp,
        input_gradient,
        jacobian,
        per_sample,
        per_sample_norm,
        sample_gradients,
    )
    from gradclock.methods.workload import Workload
    from gradclock.profiler.observing import observe
    from gradclock.torch_ext.reads import ScalarReadError, forbid_scalar_reads

__all__ = [
    "BadInput", "Result", "ScalarReadError", "Unsupported", "Workload", "arrange", "clipped_sum",
    "compare", "explain", "forbid_scalar_reads", "gradient", "hvp", "input_gradient", "jacobian",
    "load", "observe", "per_sample", "per_sample_norm", "run", "sample_gradients", "tune",
]  # fmt: skip
_HOMES = {  # the rest are in `functions`
    **dict.fromkeys(("Result", "compare", "explain", "load", "run", "tune"), "api"),
    "observe": "profiler.observing",
    **dict.fromkeys(("BadInput", "Unsupported"), "errors"),
    **dict.fromkeys(("ScalarReadError", "forbid_scalar_reads"), "torch_ext.reads"),
    "Workload": "methods.workload",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gradclock' has no attribute {name!r}")
    state = random.getstate()  # some libraries draw from it as they are imported
    try:
        return vars(import_module(f"gradclock.{_HOMES.get(name, 'functions')}"))[name]
    finally:
        random.setstate(state)


def __dir__() -> list[str]:
    return __all__
