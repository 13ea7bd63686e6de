"""NVIDIA's GPUs."""

import re
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn

from gradclock.devices import Device, Result
from gradclock.errors import Unsupported
from gradclock.host import Gpu
from gradclock.torch_ext import private, switches


def _driver() -> str | None:
    words = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(words, text=True, timeout=30).partition("\n")[0]
    return None


def _has_kernels_for(major: int, minor: int) -> bool:
    """Machine code runs within its generation, and PTX on any later card too."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major)
        for kind, a, b in built
    )


class Cuda(Device):
    profiles_kernels = captures = has_tf32 = True
    backends = switches.CUDA_BACKENDS

    def describe(self) -> tuple[Gpu | None, str]:
        major, minor = torch.cuda.get_device_capability(self.index)
        if not _has_kernels_for(major, minor):
            raise RuntimeError(f"this build has no kernels for compute capability {major}.{minor}")
        torch.backends.cudnn.version()  # raises on a cuDNN that is not torch's own
        return super().describe()

    def versions(self, present: bool) -> dict[str, object]:
        if not present:
            return {"cuda": torch.version.cuda, "cudnn": None}
        cudnn = torch.backends.cudnn.version()
        return {"cuda": torch.version.cuda, "cudnn": cudnn, "driver": _driver()}

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def require_capturable(self, model: nn.Module) -> None:
        recurrent = (m for m in model.modules() if isinstance(m, nn.RNNBase) and m.training)
        if any(m.dropout and m.num_layers > 1 for m in recurrent):
            raise Unsupported(
                "cuDNN moves a recurrent layer's dropout state on each new seed, which a CUDA "
                "graph cannot follow. Use a method without a graph."
            )

    def capture(
        self, call: Callable[[], Result], watching: AbstractContextManager[Any]
    ) -> tuple[Callable[[], None], Result, int]:
        graph, results = torch.cuda.CUDAGraph(), []

        def record() -> None:
            # After a failure, `torch.cuda.graph` would raise its own error and keep the stream.
            graph.capture_begin()
            try:
                with watching:
                    results.append(call())
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()

        self.wait()
        with torch.cuda.device(self.place), torch.cuda.stream(torch.cuda.Stream(self.place)):
            call()  # libraries must set themselves up before the capture
            call()
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")  # a failed capture can spoil the process
            try:
                call()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            self.wait()
            # The graph gets a cuBLAS workspace in its own pool, or another's end could free it.
            private.clear_cublas_workspaces()
            self.release()
            peak, _ = self.memory_of(record) or (0, 0)
            with_workspace = self.module.memory_allocated(self.place)
            private.clear_cublas_workspaces()
        workspace = with_workspace - self.module.memory_allocated(self.place)
        return graph.replay, results[0], peak - workspace  # other methods' is not counted either

    def refusal(self, error: BaseException) -> str:
        if "busy or unavailable" not in str(error):
            return ""
        return (
            "The GPU takes no further process: it is in exclusive mode (see nvidia-smi -q -d "
            "COMPUTE). compare and explain need up to three at a time. Use its default mode."
        )
