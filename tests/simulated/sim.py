"""The card as a device of gradclock's. A test copies this file to `conf/devices/`."""

from contextlib import contextmanager

import torch

import simulated.backend
from gradclock.devices import Device
from gradclock.torch_ext import batch, switches
from simulated.card import BLOCK, card


class Sim(Device):
    profiles_kernels = captures = has_tf32 = True
    backends = switches.CUDA_BACKENDS
    context_bytes = BLOCK

    def mark(self):
        event = simulated.backend.Event()
        event.record()
        return event

    def is_capturing(self):
        return torch.sim.is_current_stream_capturing()

    @contextmanager
    def traced(self, path):
        with card.profiling(path):
            yield

    def capture(self, call, watching):
        """As with a graph, each replay is one launch, and writes to the same tensors."""
        with watching:
            result = call()

        def replay():
            with card.as_one_launch():
                for kept, new in zip(batch.tensors(result), batch.tensors(call()), strict=True):
                    kept.detach().copy_(new.detach())

        return replay, result, 0
