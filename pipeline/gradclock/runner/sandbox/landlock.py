"""Linux's Landlock, by which a process gives up the right to write, for its children too."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from gradclock.runner.sandbox import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_PATH_BENEATH = 1
_CHANGES = 0b111_1111_1111_0010  # every right of Linux 6.2 but executing and reading


def allow_writing_only(folders: Iterable[Path]) -> None:
    """Raises OSError if this kernel cannot."""
    rules = linux.call("syscall", _CREATE_RULESET, struct.pack("=Q", _CHANGES), 8, 0)
    for folder in folders:
        place = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", _CHANGES, place)
        linux.call("syscall", _ADD_RULE, rules, _PATH_BENEATH, rule, 0)
        os.close(place)
    linux.forgo_privileges()
    linux.call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
