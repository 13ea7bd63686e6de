"""Keeping two gradclock processes from timing on one core or GPU at once."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gradclock.measure.host import allowed_cores


def _folder() -> Path:
    """The same for every user and job of a machine, whatever their TMPDIR."""
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = Path(os.environ.get("GRADCLOCK_LOCKS") or Path(shared, "gradclock-locks"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    return folder


@contextmanager
def exclusive(gpus: Iterable[str], doing: str, say: Callable[[str], None]) -> Iterator[None]:
    """Hold this process's cores and the GPUs. The system frees them if the process dies."""
    folder = _folder()
    names = [f"cpu-{core}" for core in allowed_cores()] + [f"gpu-{gpu}" for gpu in sorted(gpus)]
    said = False
    with ExitStack() as held:
        for name in names:
            lock, note = FileLock(folder / f"{name}.lock", mode=0o666), folder / f"{name}.txt"
            try:
                lock.acquire(timeout=0)
            except Timeout:
                holder = "another gradclock process"
                with suppress(OSError):
                    holder = note.read_text(errors="replace") or holder
                if not said:
                    say(f"Waiting for {name}, which is in use by {holder}.")
                said = True
                lock.acquire(poll_interval=0.2)
            held.callback(lock.release)
            with suppress(OSError):
                note.unlink(missing_ok=True)
                note.write_text(f"process {os.getpid()} ({doing})", errors="replace")
        yield
