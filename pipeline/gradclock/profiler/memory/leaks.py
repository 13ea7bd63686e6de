"""Which of the variables that grow are findings, and when they would fill the memory."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradclock import host
from gradclock.profiler import words
from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import Evidence, grouped
from gradclock.profiler.memory import uses
from gradclock.profiler.memory.blocks import NOWHERE, Block, Window, total
from gradclock.profiler.memory.census import Size, name_of
from gradclock.profiler.memory.courses import Courses
from gradclock.profiler.memory.findings import Peak, Waste
from gradclock.profiler.memory.growth import WORKERS, Fate, Growth
from gradclock.profiler.memory.watch import MemoryWatch
from gradclock.results.memory import NO_VARIABLE, Grower
from gradclock.torch_ext.frames import shown

_KEEP_LESS = "Keep a running total or only the latest few, or write the items to a file."
_CAUSES = {
    "kept_graph": (
        "Its tensors hold their autograd graphs, with all that those have saved.",
        "Keep each value without its graph: call .detach() on it, or .item() for a number.",
    ),
    "kept_view": (
        "It holds small views, and each keeps all of a larger tensor or array.",
        "Keep a copy of the part, from .clone() or .copy(), and not the view.",
    ),
    "leak": ("Nothing in the loop takes anything out of it.", _KEEP_LESS),
    "kept_batches": (
        "It is an iterator that keeps what it has given, as itertools.cycle does.",
        "Go through the loader anew each time, as in `while True: yield from loader`.",
    ),
    "accumulation": ("", _KEEP_LESS),
}
_FOR_WORKERS = (
    "Each worker copies the Python objects that it reads, and has its own copy of any cache. Keep "
    "the dataset's items in NumPy arrays or tensors, or use fewer workers."
)


class Leaks(Courses):
    """`peak` is that of the steps that were followed."""

    def __init__(self, watch: MemoryWatch, seen: Evidence, peak: Peak) -> None:
        super().__init__(watch, seen.epoch_steps, seen.all_steps)
        self.seen, self.peak, self.device = seen, peak, watch.steps.device
        if rate := watch.unkept_rate:
            size = Size(rate, on_device=rate * (self.device.kind != "cpu"))
            self.growths.append(
                Growth((NO_VARIABLE,), size, Fate.UNKNOWN, watch.counts[-1], 0, True)
            )

    def _site(self, each: Growth) -> Site:
        """The line that made most of what grows, or else the one that keeps it."""
        if each.path == WORKERS and self.seen.loader:
            return self.seen.loader.site
        made = self.watch.makers[each.path].most_common(1)
        return Site(*(made[0][0] if made else each.line or self.watch.stepper.default[:2]), "")

    def with_growth(self, window: Window) -> Window:
        """As that step would be at the end of those that ran."""
        extra = [
            Block(
                int(self.in_the_peak(each) * self.grown(each, window.step)),
                spot=Spot(self._site(each), ""),
                role="activations" if 2 * each.rate.in_graph > each.rate.nbytes else "other",
                keeper=name_of(each.path),
            )
            for each in self.growths
        ]
        process_bytes = window.process_bytes + total(extra)
        return replace(window, blocks=[*window.blocks, *extra], process_bytes=process_bytes)

    def _steps_left(self, each: Growth) -> int | None:
        """Until memory runs out, if nothing is known to stop it and the script lasts so long."""
        if not each.is_open:
            return None
        rates = [g.rate for g in self.growths if g is each or g.fate == Fate.ENDLESS]
        rate, passing = Size(*map(sum, zip(*rates, strict=True))), np.ptp(self.peak.window.curve())
        on_host = host.free_memory() - passing * (self.device.kind == "cpu")
        left = [on_host / max(1, rate.nbytes - rate.on_device)]
        if rate.on_device:
            left.append((self.device.free_bytes() - passing) / rate.on_device)
        here = rate.on(self.device.kind)
        if here and (limit := self.watch.limits.get(self.device.kind)):
            window = self.peak.window
            left.append(window.step + (limit - window.process_bytes) / here - self.steps)
        step = max(self.peak.window.step, int(self.steps + min(left)))
        return step if step <= min(self.all_steps, self.life(each) or step) else None

    def _course(self, each: Growth, beside: Site) -> str:
        (reach, when), maker = self.reach(each), self._site(each)
        rate = words.size(each.rate.nbytes)
        said = f"`{name_of(each.path)}` grows by {rate} a step, to {words.size(reach)} {when}."
        if maker != beside:
            said += f" Most of that is made at {words.line(maker, beside)}."
        if any(p.is_cut and not p.is_epoch for p in self.watch.steps.iterations.all):
            said += " Its validation was cut short, and a whole one may add more."
        if left := self._steps_left(each):
            said += f" At that rate, memory runs out after about {left:,} steps."
        return said

    def wastes(self) -> Iterator[Waste]:
        """Keepers that one line fills are one finding."""
        found = [waste for each in self.growths for waste in self._leak(each)]
        for alike in grouped(found, lambda waste: (waste.cause, waste.site)):
            more = f" That line also fills {len(alike) - 1} more." * (len(alike) > 1)
            nbytes = sum(waste.nbytes for waste in alike)
            yield alike[0]._replace(nbytes=nbytes, evidence=alike[0].evidence + more)

    def _leak(self, each: Growth) -> Iterator[Waste]:
        """It is told at the line that keeps it, as that is the one to change."""
        rate, site = each.rate, Site(*each.line, "") if each.line else self._site(each)
        if each.path == WORKERS:
            evidence = (
                f"Its workers' own memory grew by {words.size(self.grown(each))}, at "
                f"{words.size(rate.nbytes)} a step. Whether that stops is not known."
            )
            if each.fate != Fate.BOUNDED:
                yield Waste("worker_growth", site, int(self.grown(each)), evidence, _FOR_WORKERS)
            return
        parts = {"kept_graph": rate.in_graph, "kept_view": rate.unviewed}
        whole = {Fate.ENDLESS: "leak", Fate.EMPTIED: "accumulation"}.get(each.fate)
        if each.is_iterator and (line := uses.line_that_fills(self.watch.code, each.path[0])):
            whole, site = "kept_batches", Site(*line, "")
        if cause := next((name for name in parts if 2 * parts[name] > rate.nbytes), whole):
            nbytes = int(self.reach(each)[0] * parts.get(cause, rate.nbytes) / rate.nbytes)
            why, fix = _CAUSES[cause]
            evidence = f"{self._course(each, site)} {why}".strip()
            yield Waste(cause, site, nbytes, evidence, fix, self.horizon(each))

    def grower(self, each: Growth) -> Grower:
        site, (reach, _) = self._site(each), self.reach(each)
        if each.path == (NO_VARIABLE,):
            site = NOWHERE.site
        return Grower(
            keeper=name_of(each.path),
            file=site.file and shown(site.file),
            line=site.line,
            growth_bytes=round(each.rate.nbytes),
            fate=str(each.fate),
            bytes=round(reach),
            runs_out_at=self._steps_left(each),
        )
