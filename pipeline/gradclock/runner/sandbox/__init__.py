"""Keeping a user's script from changing any file that exists, or reporting to a tracker.

Where the system allows a mount namespace, the kernel overlays the files (`mounts`). Elsewhere
Python's file functions are redirected (`redirect`), and the kernel refuses what goes round them.
"""

import multiprocessing.util
import os
import shlex
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradclock.errors import BadInput, unknown
from gradclock.runner.sandbox import (
    landlock,
    libraries,
    macos,
    mounts,
    overlayfs,
    redirect,
    variables,
    watcher,
)
from gradclock.runner.sandbox.overlay import Overlay

CHOICE = "GRADCLOCK_SANDBOX"
_FOLDER = "GRADCLOCK_SANDBOX_FOLDER"  # how a script's children find its sandbox
_CHILDREN = Path(__file__).with_name("children")
_MKDIR = str(_CHILDREN / "mkdir.py")
_OFFLINE = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_NO_NAMESPACE = (
    "Without a mount namespace, only Python's own file functions and some libraries can be "
    "redirected. Do that step with open(), os or shutil, do it beforehand, or allow user "
    "namespaces (in Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined)."
)


def _overlay(folder: Path) -> Overlay:
    return Overlay(folder, [folder.parent])


def own_folder() -> Path:
    return Path(os.environ[_FOLDER])


def patch_python() -> None:
    """The part of the sandbox that each of the script's Python processes needs for itself."""
    folder = own_folder()
    tracking = f"sqlite:///{folder}/mlflow.db"
    variables.pin(_OFFLINE | {"MLFLOW_TRACKING_URI": tracking, "MLFLOW_REGISTRY_URI": tracking})
    libraries.install(libraries.trackers(tracking))
    if (folder / "mounts").exists():
        overlayfs.install(since=(folder / "mounts" / "root").stat().st_ctime)
    else:
        libraries.install(libraries.native_files(redirect.install(_overlay(folder))))


def _likely_places(words: Iterable[str]) -> list[Path]:
    """The folders that the script's arguments and environment name."""
    given = [os.getcwd(), tempfile.gettempdir(), *words, *os.environ.values()]
    places = []
    for text in (word.rpartition("=")[2] for word in given):
        path = Path(os.path.realpath(text))
        places.append(next(folder for folder in (path, *path.parents) if os.path.isdir(folder)))
    return list(dict.fromkeys(places))


def _confine(folder: Path, script_folder: str) -> None:
    """Have the kernel refuse what the redirection misses. Raises OSError if it cannot."""
    writable = [folder.parent, Path("/dev")]
    if sys.platform == "darwin":
        macos.allow_writing_only(writable)
        return

    def refuse(what: str) -> None:
        with suppress(FileExistsError), (folder / "refused").open("x", errors="replace") as file:
            file.write(what)

    watcher.start(_overlay(folder), [*map(os.path.realpath, sys.path), script_folder], refuse)
    with suppress(OSError):  # a second barrier, where there is one
        landlock.allow_writing_only([*writable, Path("/proc")])


def _move_temporary_folder(folder: Path) -> None:
    """Native code must be able to write there. What the old one holds stays in reach."""
    folder.mkdir()
    for entry in Path(tempfile.gettempdir()).iterdir():
        (folder / entry.name).symlink_to(entry)
    os.environ["TMPDIR"], tempfile.tempdir = str(folder.parents[1]), None
    multiprocessing.util.get_temp_dir()  # for its sockets, whose paths must be short
    os.environ["TMPDIR"], tempfile.tempdir = str(folder), None


def _redirect(folder: Path, script_folder: str) -> None:
    _move_temporary_folder(folder / "t")
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", GIT_OPTIONAL_LOCKS="0")
    (programs := folder / "bin").mkdir()
    (programs / "mkdir").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, _MKDIR])} "$@"')
    (programs / "mkdir").chmod(0o755)
    os.environ["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    try:
        _confine(folder, script_folder)
    except OSError as error:
        raise BadInput(
            "gradclock cannot keep a script from changing your files here: this system allows "
            f"neither a mount namespace nor a watch on system calls ({error}). Use Linux 5.5 or "
            "later, or time a factory."
        ) from None


def protect(folder: Path, script: str, argv: Iterable[str]) -> None:
    """Keep this process's changes, and its children's, in `folder` from now on.

    Its parent is the job's scratch folder, where the job's processes share compiled kernels.
    """
    if (way := os.environ.get(CHOICE) or "auto") not in ("auto", "redirect"):
        raise unknown(CHOICE, way, ("auto", "redirect"))
    scratch = folder.parent
    folder.mkdir()
    may_mount = way == "auto" and sys.platform == "linux"
    if not (may_mount and mounts.enter(folder, scratch, _likely_places([script, *argv]))):
        _redirect(folder, os.path.realpath(os.path.dirname(script)))
    os.environ.update(
        {_FOLDER: str(folder)},
        PYTHONPATH=os.pathsep.join(filter(None, [str(_CHILDREN), os.environ.get("PYTHONPATH")])),
        TORCHINDUCTOR_CACHE_DIR=str(scratch / "torchinductor"),
        TORCH_EXTENSIONS_DIR=str(scratch / "extensions"),
        TRITON_CACHE_DIR=str(scratch / "triton"),
        CUDA_CACHE_PATH=str(scratch / "cuda"),
    )
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
        os.environ.pop(name, None)
    patch_python()


class Stamp(NamedTuple):
    """What tells one version of a file from the next."""

    changed: float
    size: int
    inode: int


def written() -> dict[Path, Stamp]:
    """The files that the script has made or changed, by their paths within `own_folder()`."""
    found = {}
    with redirect.for_real():
        folders = list(os.walk(own_folder())) if _FOLDER in os.environ else []
    for path in (Path(folder, name) for folder, _, names in folders for name in names):
        with suppress(OSError):  # it may be gone again
            if path.parent != own_folder() and path.is_file():  # those at the top are ours
                status = path.lstat()
                stamp = Stamp(status.st_ctime, status.st_size, status.st_ino)
                found[path.relative_to(own_folder())] = stamp
    return found


def require_nothing_refused() -> None:
    """Raise BadInput if the watcher stopped something, as the script may not have noticed."""
    if _FOLDER in os.environ and (note := own_folder() / "refused").exists():
        raise BadInput(
            f"The script cannot be run safely here: {note.read_text()}, and was stopped. "
            + _NO_NAMESPACE
        )
