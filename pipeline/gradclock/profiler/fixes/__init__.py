"""The changes that `explain` and `tune` can try. Each is one subclass of `Fix`.

A project adds its own in `conf/fixes/`.
"""

import runpy

from gradclock import plugins
from gradclock.errors import BadInput, summary
from gradclock.profiler.fixes import (
    attention,
    data,
    devices,
    gradients,
    loops,
    models,
    optimizers,
    precision,
    ranks,
    repeats,
    settings,
    totals,
)
from gradclock.profiler.fixes.base import Fix
from gradclock.profiler.fixes.observed import Observed

__all__ = ["Fix", "Observed", "kinds"]
_SWITCHES = settings, data, devices, optimizers, models, precision, ranks
_REWRITES = gradients, repeats, loops, attention, totals


def kinds() -> list[type[Fix]]:
    """The shipped fixes, and then the project's."""
    members = [member for module in _SWITCHES + _REWRITES for member in vars(module).values()]
    conf = plugins.local_conf()
    for path in sorted(conf.glob("fixes/[a-z]*.py")) if conf else ():
        try:
            members += runpy.run_path(str(path)).values()
        except Exception as error:
            raise BadInput(
                f"Cannot import {path}. {summary(error)}. Mend that, and run again."
            ) from None
    found = (m for m in members if isinstance(m, type) and issubclass(m, Fix))
    return list(dict.fromkeys(found))
