"""Importing a factory's libraries once, in a process that the workers then fork from."""

import gc
import os
from dataclasses import replace

import psutil
import torch

from gradclock.built import after_import
from gradclock.workers.requests import Preload
from gradclock.workloads import loading


def _holdings() -> tuple[int, int, int]:
    """What a fork would lose or share. It first forks, as that makes BLAS end its own threads."""
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), len(process.children())


def preload(request: Preload) -> bool:
    """A factory may import as it runs, so it is called. Returns whether forking is still safe.

    It is not if the user's code left a thread, an open file or a child process, as a GPU does.
    """
    torch.set_num_threads(1)  # no thread pool survives a fork
    before = _holdings()
    after_import(request.source)
    loading.build(replace(request.source, fix=()), request.batch_size, request.args)
    loading.take_back()
    gc.collect(1)
    return all(now <= then for now, then in zip(_holdings(), before, strict=True))
