"""Intel's GPUs."""

from gradclock.devices import Device


class Xpu(Device):
    profiles_kernels, counts_allocations = True, False
