"""Running a target, which is a factory or a script: workers, timing and checks."""

import sys

from gradclock.errors import BadInput

if sys.platform == "win32":  # before a module below fails on what only POSIX has
    raise BadInput(
        "gradclock's commands need Linux or macOS, and this is Windows. Run them under WSL. "
        "Functions such as gradclock.per_sample do not need that."
    )
