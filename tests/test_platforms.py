"""Other systems and other versions of Python, imitated."""

import fcntl
import importlib
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

import gradclock
from gradclock.runner.sandbox import overlay, redirect
from support import ROOT, shell

ON_WINDOWS = """
import sys, gradclock.cli
sys.platform, sys.modules["fcntl"] = "win32", None
try:
    gradclock.explain
except gradclock.BadInput as error:
    print(error)
sys.exit(gradclock.cli.main(["explain", "train.py"]))
"""


def test_on_windows_a_command_says_what_it_needs():
    done = shell(sys.executable, "-c", ON_WINDOWS, code=2)
    assert done.stdout == done.stderr
    assert "Run them under WSL" in done.stderr


def test_on_macos_a_folders_descriptor_is_resolved_without_proc(monkeypatch, tmp_path):
    def ask(descriptor, command, room):
        return {(999, 50): os.fsencode(tmp_path)}[descriptor, command].ljust(len(room), b"\0")

    files = redirect.Redirect(overlay.Overlay(tmp_path / "scratch", []))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_GETPATH", 50, raising=False)
        patch.setattr(fcntl, "fcntl", ask)
        assert files.path("a", 999) == overlay.absolute("a", 999) == str(tmp_path / "a")


def test_an_archive_is_not_unpacked_by_a_python_that_cannot_filter_it(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.delattr(tarfile, "data_filter", raising=False)
    with pytest.raises(gradclock.BadInput, match=r"Use 3\.11\.4 or later"):
        importlib.import_module("reference").take_in("gpu.tar.gz")


@pytest.mark.parametrize(
    ("version", "fits"), [("3.10.9", False), ("3.11.2", True), ("3.14.0", True), ("3.15.0", False)]
)
def test_make_names_the_pythons_that_the_lock_installs_on(version, fits):
    shutil.copy(ROOT / "Makefile", ".")
    Path("requirements").mkdir()
    for name in ("requirements/base.txt", "pyproject.toml"):
        Path(name).touch()
    Path("python").write_text(f'#!/bin/sh\n[ "$1" = -V ] && echo Python {version}')
    Path("python").chmod(0o755)
    printed = shell("make", ".venv/installed", "PYTHON=./python", code=2).stdout
    assert ("-m venv" in printed, "need Python 3.11 to 3.14" in printed) == (fits, not fits)
