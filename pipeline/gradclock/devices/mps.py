"""Apple's GPUs, which share the host's memory."""

import torch

from gradclock import host
from gradclock.core.run_record import Gpu
from gradclock.devices import Device


class Mps(Device):
    counts_allocations = False

    def describe(self) -> tuple[Gpu, str]:
        return Gpu(name="Apple GPU", memory_bytes=torch.mps.recommended_max_memory()), "mps"

    def free_bytes(self) -> int:
        return host.free_memory()
