"""Apple's GPUs, which share the host's memory."""

import torch

from gradclock import host
from gradclock.devices import Device
from gradclock.host import Gpu


class Mps(Device):
    counts_allocations = False

    def describe(self) -> tuple[Gpu, str]:
        return Gpu(name="Apple GPU", memory_bytes=torch.mps.recommended_max_memory()), "mps"

    def free_bytes(self) -> int:
        return host.free_memory()

    def room(self) -> float:
        return 0.9 * host.free_memory() // max(1, torch.mps.driver_allocated_memory())
