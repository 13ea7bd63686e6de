"""Python runs this as it starts. A guarded script's children find it first on their PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_HERE = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _HERE]

if sys.version_info >= (3, 11):  # noqa: UP036 (the child may be another Python than ours)
    sys.path.append(os.path.abspath(os.path.join(_HERE, "../../..")))
    from gradclock.runner import sandbox

    sys.path.pop()
    sandbox.patch_python()

if (_hidden := PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    _hidden.loader.exec_module(module_from_spec(_hidden))
