"""Keeping two gradclock processes from timing on one core or GPU, or writing to one place."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gradclock.host import allowed_cores

Say = Callable[[str], None]


def _folder() -> Path:
    """The same for every user and job of a machine, whatever their TMPDIR."""
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = Path(os.environ.get("GRADCLOCK_LOCKS") or Path(shared, "gradclock-locks"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    return folder


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _remove(note: Path) -> None:
    with suppress(OSError):
        note.unlink()


def exclusive(gpus: Iterable[str], doing: str, say: Say) -> AbstractContextManager[None]:
    """Hold this process's cores and the GPUs."""
    names = [f"cpu-{core}" for core in allowed_cores()] + [f"gpu-{gpu}" for gpu in sorted(gpus)]
    return _holding({name: name for name in names}, doing, say)


def writing(out: Path, doing: str, say: Say) -> AbstractContextManager[None]:
    """Hold a result folder, which need not exist yet."""
    return _holding({f"out-{_digest(os.path.realpath(out))}": f"out={out}"}, doing, say)


def logging_to(uri: str, say: Say) -> AbstractContextManager[None]:
    """Hold an MLflow server, where looking for a run and creating it are two requests."""
    return _holding({f"mlflow-{_digest(uri)}": "MLflow"}, "logging its results", say)


@contextmanager
def _holding(titles: dict[str, str], doing: str, say: Say) -> Iterator[None]:
    """Take each named lock in order. The system frees them if the process dies."""
    folder, said = _folder(), False
    with ExitStack() as held:
        for name, title in titles.items():
            lock, note = FileLock(folder / f"{name}.lock", mode=0o666), folder / f"{name}.txt"
            try:
                lock.acquire(timeout=0)
            except Timeout:
                holder = "another gradclock process"
                with suppress(OSError):
                    holder = note.read_text(errors="replace") or holder
                if not said:
                    say(f"Waiting for {title}, which is in use by {holder}.")
                said = True
                lock.acquire(poll_interval=0.2)
            held.callback(lock.release)
            held.callback(_remove, note)
            _remove(note)  # a killed process's, which may be another user's
            with suppress(OSError):
                note.write_text(f"process {os.getpid()} ({doing})", errors="replace")
        yield
