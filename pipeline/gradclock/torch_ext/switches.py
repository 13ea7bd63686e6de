"""torch's process-wide settings. Cases share a worker, so each sets its own before every turn."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

Precisions = dict[str, str]  # how each backend computes in float32: ieee, tf32, bf16 or none
CUDA_BACKENDS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn")
CPU_BACKENDS = ("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_STEPS = {"tf32": 2**-10, "bf16": 2**-7}
_PARENTS = ("", "cudnn")  # a backend that is set to none follows these
_HOLDERS: dict[str, Any] = {
    name: attrgetter(name)(torch.backends) if name else torch.backends
    for name in (*_PARENTS, *CUDA_BACKENDS, *CPU_BACKENDS)
}


def precisions() -> Precisions:
    return {name: holder.fp32_precision for name, holder in _HOLDERS.items()}


def set_precisions(wanted: Precisions) -> None:
    for name in _PARENTS:
        if _HOLDERS[name].fp32_precision != wanted[name]:
            _HOLDERS[name].fp32_precision = wanted[name]
    differing = {name for name, value in precisions().items() if value != wanted[name]}
    # torch raises where its older flags disagree with these, so they are set first.
    if differing & {"cuda.matmul", "mkldnn.matmul"}:
        level = "high" if wanted["cuda.matmul"] == "tf32" else "highest"
        torch.set_float32_matmul_precision("medium" if wanted["mkldnn.matmul"] == "bf16" else level)
        differing |= {"cuda.matmul", "mkldnn.matmul"}
    if differing & {"cudnn.conv", "cudnn.rnn"}:
        torch.backends.cudnn.allow_tf32 = wanted["cudnn.conv"] == "tf32"
        differing |= {"cudnn.conv", "cudnn.rnn"}
    for name in differing:
        _HOLDERS[name].fp32_precision = "none"
        if _HOLDERS[name].fp32_precision != wanted[name]:
            _HOLDERS[name].fp32_precision = wanted[name]


def in_full(given: Precisions, backends: Iterable[str]) -> Precisions:
    """With none of these backends rounding float32 to a shorter format."""
    return given | {name: "ieee" for name in backends if given[name] in ("tf32", "bf16")}


def rounding(backends: Iterable[str]) -> float:
    """The coarsest relative step to which one of these backends now rounds float32."""
    return max((_STEPS.get(_HOLDERS[name].fp32_precision, 0) for name in backends), default=0)


@dataclass(frozen=True)
class Switches:
    threads: int
    anomaly_mode: bool
    precisions: Precisions
    cudnn_benchmark: bool
    deterministic: bool
    default_dtype: torch.dtype

    @classmethod
    def read(cls) -> "Switches":
        return cls(
            torch.get_num_threads(),
            torch.is_anomaly_enabled(),
            precisions(),
            torch.backends.cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(),
            torch.get_default_dtype(),
        )

    def apply(self) -> None:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        if torch.are_deterministic_algorithms_enabled() != self.deterministic:
            torch.use_deterministic_algorithms(self.deterministic)
        set_precisions(self.precisions)
        torch.set_anomaly_enabled(self.anomaly_mode)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.set_default_dtype(self.default_dtype)

    def describe(self) -> dict[str, object]:
        return vars(self) | {
            "tf32_matmul": self.precisions["cuda.matmul"] == "tf32",
            "tf32_cudnn": self.precisions["cudnn.conv"] == "tf32",
            "precisions": {k: v for k, v in self.precisions.items() if v in ("tf32", "bf16")},
            "default_dtype": str(self.default_dtype),
        }
