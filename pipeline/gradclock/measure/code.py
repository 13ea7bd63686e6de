"""Noticing that the user's files changed: every worker imports them afresh."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gradclock.errors import BadInput


def digests(files: Iterable[str]) -> dict[str, str]:
    """Of those that exist. A library may import a temporary file and then remove it."""
    found = {}
    for file in sorted(files):
        with suppress(OSError):
            found[file] = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return found


def require_unchanged(code: Mapping[str, str]) -> None:
    for file, digest in digests(code).items():
        if digest != code[file]:
            raise BadInput(
                f"{file} changed during the run, which stops so as not to mix two versions' times. "
                "Run it again: with the change undone, the same out= resumes."
            )
