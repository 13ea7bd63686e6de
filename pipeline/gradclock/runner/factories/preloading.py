"""Importing a factory's libraries once, in a process that the workers then fork from."""

import gc
import operator
import os

import psutil
import torch

from gradclock.runner.factories import loading
from gradclock.runner.factories.built import after_import
from gradclock.runner.factories.importing import find_factory
from gradclock.runner.workers.requests import Preload
from gradclock.torch_ext import batch


def _holdings() -> tuple[int, int, int]:
    """What a fork would lose or share. It first forks, as that makes BLAS end its own threads."""
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), len(process.children())


def preload(request: Preload) -> int | None:
    """A factory may import as it runs, so it is called. Returns the batch size, or None.

    None means that it left a thread, an open file or a child process, as using a GPU does.
    """
    torch.set_num_threads(1)  # no thread pool survives a fork
    before = _holdings()
    after_import(request.target)
    work = loading.build(request.target, request.batch_size, request.args)
    size = request.batch_size or loading.default_batch_size(find_factory(request.target))
    size = size or batch.batch_size(work.inputs, work.targets)
    del work
    loading.take_back()
    gc.collect(1)
    return size if all(map(operator.le, _holdings(), before)) else None
