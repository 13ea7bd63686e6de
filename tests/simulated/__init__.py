"""A simulated GPU, whose device type is `sim`. Importing `simulated.backend` makes it torch's.

It computes on the CPU at once, and charges a modelled time to its queue. It shows whether our
logic is right, and says nothing of a real card's speed.
"""

import sys
from importlib.machinery import SourceFileLoader
from importlib.util import spec_from_loader
from pathlib import Path

_NATIVE = "simulated.backend", "simulated.card", "simulated.kernels"


class _AsNativeCode(SourceFileLoader):
    """A real device runs no Python, so these modules' lines must not pass for a user's."""

    def get_code(self, name):
        return compile(self.get_data(self.path), f"<frozen {name}>", "exec")

    @classmethod
    def find_spec(cls, name, path, target=None):
        file = Path(__file__).with_name(f"{name.rpartition('.')[2]}.py")
        return spec_from_loader(name, cls(name, str(file))) if name in _NATIVE else None


sys.meta_path.insert(0, _AsNativeCode)
