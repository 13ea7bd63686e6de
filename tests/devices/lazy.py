"""torch's lazy device. It puts its work off until a wait, and refuses CPU tensors."""

import torch._lazy.ts_backend

from gradclock import host
from gradclock.devices import Device
from gradclock.torch_ext import batch

torch._lazy.ts_backend.init()


class Lazy(Device):
    captures = True
    module = torch.cpu

    def describe(self):
        return {"name": "Lazy", "memory_bytes": 0}, "lazy"

    def activate(self):
        pass

    release = activate

    def wait(self):
        torch._lazy.mark_step()
        torch._lazy.wait_device_ops()

    def free_bytes(self):
        return host.free_memory()

    def memory_of(self, call):
        return None

    def random_state(self):
        return torch.get_rng_state()

    def set_random_state(self, state):
        torch.set_rng_state(state)

    def capture(self, call, watching):
        """As with a graph, each replay writes to the same tensors."""
        with watching:
            result = call()

        def replay():
            for kept, new in zip(batch.tensors(result), batch.tensors(call()), strict=True):
                kept.detach().copy_(new.detach())

        return replay, result, 0
