"""Fixes that turn a process-wide switch, or freeze what is not trained."""

import ast
import os
import platform
from collections.abc import Container, Iterator

import torch
from torch import nn

from gradclock import host
from gradclock.profiler.fixes.base import LEAST_SHARE, Edits, Fix
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.observer import CROWDED
from gradclock.profiler.patches.source import argument
from gradclock.profiler.probes import ONE_THREAD
from gradclock.profiler.upcoming import word_of
from gradclock.runner.loops.roots import path_to
from gradclock.runner.workers.heap import THRESHOLDS

_BY_THREADS, _BY_CHECKS = 0.15, 0.1  # guesses at the share of the time that each may save
_PAGE_FAULT_S = 2e-6
_KEEP_FREED_MEMORY = """\
if $platform.libc_ver()[0] == "glibc":  # reuse freed memory, which spares page faults
    $ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
    $ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD"""


def _without_anomaly_mode(seen: Observed) -> Edits:
    yield from seen.turned_off("detect_anomaly")
    for source, call in seen.calls("detect_anomaly", "set_anomaly_enabled"):
        if word_of(call.func) == "detect_anomaly":
            yield from source.wrap(call, "$torch.autograd.set_detect_anomaly(False)")
        elif isinstance(mode := argument(call, 0, "mode"), ast.Constant) and mode.value:
            yield from source.wrap(mode, "False")


class NoAnomalyMode(Fix):
    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if seen.evidence.anomaly_mode:
            clue = seen.clue("anomaly_mode")
            yield cls(name="no_anomaly_mode", edits=_without_anomaly_mode(seen), clue=clue)


def _frozen_parts(module: nn.Module, name: str, unread: Container[int]) -> Iterator[str]:
    """The fewest modules and weights, as Python, that cover the weights with these ids."""
    trainable = [id(p) in unread for p in module.parameters() if p.requires_grad]
    if trainable and all(trainable):
        yield name
    elif any(trainable):
        own = module.named_parameters(recurse=False)
        yield from (path_to(name, key) for key, p in own if id(p) in unread)
        for key, child in module.named_children():
            yield from _frozen_parts(child, path_to(name, key), unread)


class Freeze(Fix):
    """Freeze the weights whose gradients nothing reads."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        unread = seen.observer.readers.unread
        parts = [(m, part) for m in seen.models for part in _frozen_parts(m, "{0}", unread)]
        if parts:
            doubt = seen.later.may_train(unread) if seen.later else ""
            clue = seen.clue("unused", "unneeded_gradients")
            yield cls(
                name="freeze",
                edits=(
                    e for m, part in parts for e in seen.after([m], f"{part}.requires_grad_(False)")
                ),
                condition=doubt and f"nothing trains those weights later, and {doubt}",
                clue=clue,
                saves=None if clue else seen.share("backward") / 4,
                by_gradient=not seen.evidence.goal.trains,  # that would miss those weights' part
            )


class FlushDenormals(Fix):
    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if clue := seen.clue("denormals"):
            edits = seen.at_the_start("$torch.set_flush_denormal(True)")
            yield cls(name="flush_denormals", edits=edits, clue=clue)


class KeepFreedMemory(Fix):
    """Stop glibc from handing back, in each step, the memory that the next one needs again."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        share = min(1, seen.evidence.page_faults * _PAGE_FAULT_S)
        is_default = platform.libc_ver()[0] == "glibc" and THRESHOLDS.keys().isdisjoint(os.environ)
        if seen.later and is_default and share >= LEAST_SHARE:
            edits = seen.at_the_start(_KEEP_FREED_MEMORY)
            yield cls(name="keep_freed_memory", edits=edits, saves=share)


class NoArgumentChecks(Fix):
    """Spare the checks that each of torch's distributions makes of its arguments."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        traces = seen.evidence.trace, *seen.evidence.rare
        if any("_validate_sample" in names for each in traces for names in each.callees.values()):
            code = "$torch.distributions.Distribution.set_default_validate_args(False)"
            yield cls(name="no_argument_checks", edits=seen.at_the_start(code), saves=_BY_CHECKS)


def _with_threads(seen: Observed, count: int) -> Edits:
    calls = [made for made in seen.calls("set_num_threads") if made.node.args]
    for source, call in calls:
        if isinstance(call.args[0], ast.Constant):
            yield from source.wrap(call.args[0], str(count))
    if not calls:
        yield from seen.at_the_start(f"$torch.set_num_threads({count})  # measured to be faster")


class Threads(Fix):
    """Use all of a rank's cores, or half as many threads as now. A factory has `threads=`."""

    rivals = "threads"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        is_crowded = {CROWDED, ONE_THREAD} & {*seen.observer.warnings}  # fewer would win, for now
        if seen.evidence.on_gpu or is_crowded or not seen.later:
            return
        now, cores = torch.get_num_threads(), host.usable_cores() // seen.observer.steps.world.size
        for count in sorted({max(1, cores), max(1, now // 2)} - {now}):
            yield cls(name=f"threads_{count}", edits=_with_threads(seen, count), saves=_BY_THREADS)
