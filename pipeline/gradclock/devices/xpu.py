"""Intel's GPUs, whose allocator does not count its allocations."""

from collections.abc import Callable

from gradclock.devices import Device


class Xpu(Device):
    profiles_kernels = True

    def memory_of(self, call: Callable[[], object]) -> None:
        return None
