"""Fixes for a loop on a GPU: how batches reach it, and which convolution kernels it uses."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gradclock.profiler.fixes.base import Fix, Observed, place
from gradclock.torch_ext.patching import around

_lasting = ExitStack()


def _pinning(plain: Any, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
    plain(loader, *args, **kwargs)
    loader.pin_memory = True


def _without_blocking(plain: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only a pinned tensor's upload: a download that does not block would be read too early."""
    is_given = any(type(argument) is bool for argument in args)
    if not is_given and not torch.compiler.is_compiling() and tensor.is_cpu and tensor.is_pinned():
        kwargs["non_blocking"] = True
    return plain(tensor, *args, **kwargs)


class PinMemory(Fix):
    """Load into pinned memory, and upload from there without waiting."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        loader, activity = seen.observer.loader, seen.evidence.activity
        if not (seen.evidence.on_gpu and seen.evidence.loader and isinstance(loader, DataLoader)):
            return
        if activity:
            blocks = (activity.drains & activity.in_phase("transfer")).any()
            may_gain = blocks or activity.pageable_bytes.any()
        else:
            may_gain = not loader.pin_memory
        if may_gain and seen.observer.has_host_batches:
            yield cls(
                name="pin_memory",
                code="pin_memory=True  # and move each batch with .to(device, non_blocking=True)",
                where=place("among the DataLoader's arguments at", seen.maker(loader)),
                clue=seen.clue("host_copies"),
                by_gradient=False,
            )

    def at_start(self) -> None:
        _lasting.enter_context(around(DataLoader, "__init__", _pinning))
        for name in ("to", "cuda"):
            _lasting.enter_context(around(Tensor, name, _without_blocking))


class CudnnBenchmark(Fix):
    """Let cuDNN time its kernels for each new shape, and keep the fastest."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        has_cudnn = "cudnn.conv" in seen.observer.steps.device.backends
        convolves = any("convolution" in op.name for op in seen.evidence.ops)
        cudnn = torch.backends.cudnn
        must_repeat = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        if has_cudnn and convolves and not (cudnn.benchmark or must_repeat):
            yield cls(
                name="cudnn_benchmark",
                code="torch.backends.cudnn.benchmark = True",
                where="before the loop, after any other such line",
            )

    def on_model(self, number: int, model: torch.nn.Module) -> None:
        torch.backends.cudnn.benchmark = True
