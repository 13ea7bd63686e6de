"""Temporary folders. One that a killed run left behind is removed by the next run."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SHARED_MEMORY_NOTE = (
    ".gradclock-shm-"  # in a sandbox, before the name of what its script made there
)
_PREFIX = "gradclock-"
_LOCK = ".gradclock-scratch"  # marks the folder as ours, and is locked while it is in use


def remove(folder: Path) -> None:
    """Delete a folder, including any parts that were made read-only. Links are not followed."""
    for note in [*folder.glob(f"{SHARED_MEMORY_NOTE}*"), *folder.glob(f"*/{SHARED_MEMORY_NOTE}*")]:
        Path("/dev/shm", note.name.removeprefix(SHARED_MEMORY_NOTE)).unlink(missing_ok=True)
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError), mark.open("r+") as lock:
            if not mark.parent.is_symlink() and mark.parent.stat().st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(mark.parent)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new temporary folder, deleted afterwards."""
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "lock").rename(folder / _LOCK)  # so that nobody finds it before it is locked
        try:
            yield folder
        finally:
            remove(folder)
