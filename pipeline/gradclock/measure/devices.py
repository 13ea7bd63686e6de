"""What differs between the CPU and a GPU: waiting, memory, and process-wide switches."""

import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from gradclock import torch_private
from gradclock.measure import host
from gradclock.measure.clock import Clock


def clock_for(device: torch.device) -> Clock:
    return Clock(partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return host.free_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def memory_of(call: Callable[[], Any], device: torch.device) -> tuple[int, int]:
    """The most tensor bytes that a call adds at once, and how many allocations it makes."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)
        call()
        after = torch.cuda.memory_stats(device)
        peak = after["allocated_bytes.all.peak"] - before["allocated_bytes.all.current"]
        return peak, after["allocation.all.allocated"] - before["allocation.all.allocated"]
    with torch_private.profiled(operators=False) as events:
        call()
    changes = [event.nbytes for event in events if event.name == "[memory]"]
    return max(accumulate(changes, initial=0)), sum(change > 0 for change in changes)


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or "can't allocate memory" in str(error) or "out of memory" in str(error)


@dataclass(frozen=True)
class Switches:
    """Process-wide settings. Cases share a worker, so each sets its own before every turn."""

    threads: int
    anomaly_mode: bool
    tf32_matmul: bool
    tf32_cudnn: bool
    cudnn_benchmark: bool
    deterministic: bool
    default_dtype: torch.dtype

    @classmethod
    def read(cls) -> "Switches":
        backends: Any = torch.backends
        return cls(
            torch.get_num_threads(),
            torch.is_anomaly_enabled(),
            backends.cuda.matmul.fp32_precision == "tf32",
            backends.cudnn.conv.fp32_precision == "tf32",
            backends.cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(),
            torch.get_default_dtype(),
        )

    def with_tf32(self) -> "Switches":
        return replace(self, tf32_matmul=True, tf32_cudnn=True)

    def apply(self) -> None:
        now = Switches.read()
        if now.threads != self.threads:
            torch.set_num_threads(self.threads)
        if now.deterministic != self.deterministic:
            torch.use_deterministic_algorithms(self.deterministic)
        if now.tf32_matmul != self.tf32_matmul:
            # The older flag sets the newer one too, and Inductor raises if the two disagree.
            torch.backends.cuda.matmul.allow_tf32 = self.tf32_matmul
        if now.tf32_cudnn != self.tf32_cudnn:
            torch.backends.cudnn.allow_tf32 = self.tf32_cudnn
        torch.set_anomaly_enabled(self.anomaly_mode)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.set_default_dtype(self.default_dtype)

    def describe(self) -> dict[str, Any]:
        return asdict(self) | {"default_dtype": str(self.default_dtype)}


def describe_machine() -> tuple[dict[str, Any], list[str]]:
    """What a timing depends on, naming no host; and each GPU's unique id, for the locks."""
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    libraries = {
        "gpus": [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus],
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version() if gpus else None,
        },
    }
    return host.describe(libraries), [str(gpu.uuid) for gpu in gpus]
