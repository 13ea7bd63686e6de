"""A worker's whole answer about a target: it runs that as a loop, observes it and diagnoses it."""

import os
import time

import psutil
import torch
from torch import nn

from gradclock import host, quantities
from gradclock.checks.independence import require_independent
from gradclock.profiler import fixes
from gradclock.profiler.charges import Site
from gradclock.profiler.diagnosis import diagnose, of_memory_alone
from gradclock.profiler.later import Later
from gradclock.profiler.memory.exhaustion import Rerun
from gradclock.profiler.observer import LEAST_STEPS, Observer
from gradclock.profiler.probes import Probes
from gradclock.profiler.ranks import joining
from gradclock.profiler.requests import Diagnose, Diagnosis, ExplainExhaustion
from gradclock.results.findings import Explanation
from gradclock.runner.cases import PlannedCase
from gradclock.runner.factories.importing import find_factory, forget_user_modules
from gradclock.runner.loops import limits, scripts, stepping
from gradclock.runner.loops.factory import FactoryLoop
from gradclock.runner.loops.roots import watching_roots
from gradclock.runner.loops.steps import Ended, Steps
from gradclock.runner.ranks import groups
from gradclock.runner.ranks.world import shared_cores
from gradclock.torch_ext.frames import first_line

_BRIEF_START_S = 2


def _build(observer: Observer, factory: FactoryLoop) -> None:
    if torch.is_anomaly_enabled():  # a parent imported the line that did it, unseen
        forget_user_modules()
    factory.build()
    observer.default = Site(*(first_line(find_factory(factory.planned.target)) or ("", 0)), "")
    if (problem := factory.built.problem).goal.per_sample:
        require_independent(problem, *problem.data)


def _limits(planned: PlannedCase) -> dict[str, float]:
    return {planned.case.device.partition(":")[0]: planned.memory} if planned.memory else {}


def survey(request: Diagnose) -> Diagnosis | None:
    """Of several ranks, one answers. Raises `BadInput` if a script ends too soon."""
    planned, target, began = request.planned, request.planned.target, time.monotonic()
    followed = quantities.kind(planned.case.quantity).explained_as or planned.case.quantity
    kinds, folder, models = fixes.kinds(), os.getcwd(), list[nn.Module]()
    steps = Steps(finds_ends=target.is_script, splits=True)
    observer = Observer(steps, Site(target.location, 1, ""), request.seconds, is_disposable=True)
    observer.factory = stepping.start(planned.changed(quantity=followed), steps, request.sandbox)
    observer.memory.limits = _limits(planned)
    follow = stepping.follow_thread_variable()

    def on_root(number: int, root: nn.Module) -> None:
        follow(number, root)
        models.append(root)

    with observer.watching(), observer.spikes.watching():
        if observer.factory:
            _build(observer, observer.factory)
        try:
            with watching_roots(on_root):
                steps.advance()
                groups.require_one(steps.world, target.label)
                observer.later = None if observer.factory else Later(steps.loop.gr_frame)
                start_s, threads = time.monotonic() - began, torch.get_num_threads()
                observer.warm_up()
            is_enough = observer.gather()
        except Ended:
            is_enough = False
    if (explained := joining.join(observer, is_enough)) is None:
        raise scripts.too_few(target.label, len(steps.history), LEAST_STEPS + 2)
    if explained != steps.world.rank:
        return None
    if warning := shared_cores(size := steps.world.size, threads):
        observer.warnings.append(warning)
    os.chdir(folder)  # which the script may have left
    limits.lift()
    on_host = 0.8 * host.free_memory() // (size * psutil.Process().memory_info().rss)
    copies = 1 + min(on_host, steps.device.room())
    steps.device.release()  # for the tensors on which its rates are measured
    found = diagnose(observer, planned.case, kinds, models)
    is_brief = start_s < _BRIEF_START_S + 4 * found.explanation["call_s"]
    in_turn = is_brief and not observer.evidence.on_gpu and 2 * threads * size > host.usable_cores()
    return found._replace(start_s=start_s, starts_in_turn=in_turn, copies=copies)


def exhaustion(request: ExplainExhaustion) -> Explanation | None:
    planned, folder = request.planned, os.getcwd()
    steps = Steps(finds_ends=planned.target.is_script, splits=True)
    probes = Probes(steps, Site(planned.target.location, 1, ""), is_disposable=True)
    probes.factory = stepping.start(planned, steps, request.sandbox)
    probes.memory.limits = _limits(planned)
    with probes.watching():
        memory = Rerun(probes, folder).memory()
    return memory and of_memory_alone(memory, planned.case)


def loops_in_vmap(planned: PlannedCase) -> bool:
    """Whether `vmap` runs one of the factory's operators once for each sample."""
    observer = Observer(steps := Steps(finds_ends=False), Site("", 0, ""))
    observer.factory = FactoryLoop(planned, steps)
    observer.factory.build()
    steps.advance()
    observer.find_vmap_fallbacks()
    return bool(observer.evidence.vmap_fallbacks)
