"""A worker's whole answer about a loop: its diagnosis, and what might be changed in it."""

import os
import time

import psutil
from torch import nn
from torch.utils.data import DataLoader

from gradclock.core.charges import Site
from gradclock.diagnose import unedited
from gradclock.diagnose.candidates import Candidates, Names
from gradclock.diagnose.later import Later
from gradclock.diagnose.live import LEAST_STEPS, LiveObserver
from gradclock.diagnose.parts import follow_workers
from gradclock.diagnose.rounds import Rounds
from gradclock.measure import stepping
from gradclock.workers.requests import Survey, SurveyLoop
from gradclock.workloads import scripts
from gradclock.workloads.frames import first_line
from gradclock.workloads.importing import find_factory
from gradclock.workloads.roots import watching_roots
from gradclock.workloads.steps import Ended, Steps


def survey(request: SurveyLoop) -> Survey:
    planned, steps, began = request.planned, Steps(), time.monotonic()
    source = planned.source
    stepping.start(planned, steps, request.scratch / "survey")
    is_factory = source.argv is None
    names = Names("model" if is_factory else "")
    line = first_line(find_factory(source)) if is_factory else None
    observer = LiveObserver(steps, Site(*(line or (source.location, 1)), ""))
    folder, follow = os.getcwd(), stepping.follow_thread_variable()

    def on_root(number: int, root: nn.Module) -> None:
        follow(number, root)
        names.note(number, root)

    with observer.watching():
        try:
            with watching_roots(on_root):
                steps.advance()
                start_s = time.monotonic() - began
                later = None if is_factory else Later(steps.loop.gr_frame)
                observer.warm_up()
            is_enough = observer.gather()
        except Ended:
            is_enough = False
    if not is_enough:
        raise scripts.too_few(source.label, len(steps.history), LEAST_STEPS + 2)
    seen, loader = observer.evidence, observer.loader
    if seen.loader and isinstance(loader, DataLoader) and loader.num_workers:
        follow_workers(seen, loader, Rounds({}, observer.default, ()), seen.loader.site)
    os.chdir(folder)  # which the script may have left
    diagnosis, suspected = unedited.diagnose(observer, source.label)
    candidates = list(Candidates(observer, names, suspected, later)) if request.for_tuning else []
    return Survey(diagnosis, candidates, start_s, psutil.Process().memory_info().rss)
