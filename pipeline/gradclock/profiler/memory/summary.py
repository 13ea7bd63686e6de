"""From what was watched of a loop's memory to what `findings.json` says of it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradclock.profiler import words
from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Evidence
from gradclock.profiler.memory import findings
from gradclock.profiler.memory.blocks import NEVER, NOWHERE, Block, Window, total
from gradclock.profiler.memory.findings import Peak, Waste
from gradclock.profiler.memory.growth import WORKERS, Fate
from gradclock.profiler.memory.leaks import Leaks
from gradclock.profiler.memory.watch import MemoryWatch
from gradclock.results.memory import ROLES, Grower, Holder, Memory, MemoryFinding, Outside
from gradclock.torch_ext.frames import shown

_POINTS, _MOST_LINES = 240, 20


class Summary:
    def __init__(self, watch: MemoryWatch, seen: Evidence) -> None:
        self.watch, self.seen, self.device = watch, seen, watch.steps.device
        self.peak = Peak.of(watch.windows)
        self.leaks = Leaks(watch, seen, self.peak)
        self._spare_what_rare_lines_name()

    def _spare_what_rare_lines_name(self) -> None:
        """A branch that has not been taken may read it."""
        kept = [block for window in self.watch.windows for block in window.blocks if block.keeper]
        names = {block: re.split(r"[.\[]", block.keeper)[0] for block in kept if block.is_new}
        ran = {spot.site[:2] for spot in self.seen.wall} | (self.watch.stepper.usual_lines or set())
        read = {each.word for each in self.watch.code.not_yet_run(set(names.values()), ran)}
        may_differentiate = any(self.watch.code.not_yet_run({"backward", "grad"}, ran))
        for block in (block for block in names if names[block] in read):
            if may_differentiate or not block.is_for_no_backward:
                block.last_read = NEVER

    def _outside(self, peak: Peak) -> Iterator[Waste]:
        """Where the process needed far more than in any step that was followed."""
        spikes = self.watch.stepper.spikes
        followed = peak.window.process_bytes if self.device.kind == "cpu" else total(peak.held)
        passing = spikes.highest - followed
        for line, rise in spikes.latest(passing).most_common(1):
            is_usual = any(s.site[:2] == line and not s.site.occasion for s in self.seen.wall)
            if findings.matters(passing, followed) and not is_usual:
                yield Waste(
                    "spike",
                    Site(*line, ""),
                    passing,
                    f"Outside the steps that were followed, the process peaks at "
                    f"{words.size(spikes.highest)}. It rises most here, by {words.size(rise)}.",
                    "Do this work a piece at a time, and keep only what is needed of each piece, "
                    "in a compact array.",
                )

    def _over_the_run(self) -> list[tuple[int, int]]:
        counts = self.watch.counts[: self.watch.uncut]
        return [(count.step, round(count.total(self.device.kind))) for count in counts]

    def memory(self, peak: Peak | None = None) -> Memory:
        """The `peak` is by default that of the windows, with what has grown since."""
        alone, leaks = total(self.peak.held), self.leaks
        peak = peak or Peak.of([leaks.with_growth(window) for window in self.watch.windows])
        held = [*leaks.wastes(), *self.watch.lasting]
        wastes = findings.wastes(self.peak) + [w for w in held if findings.matters(w.nbytes, alone)]
        outside = list(self._outside(peak))
        large = [g for g in leaks.growths if findings.matters(leaks.reach(g)[0], alone)]
        unbounded = (g for g in leaks.growths if g.fate != Fate.BOUNDED and g.path != WORKERS)
        memory = described(
            peak,
            self.device.kind,
            wastes or outside,  # another finding may be that one's cause
            growth_bytes=round(sum(each.rate.nbytes for each in unbounded)),
            growing=list(map(leaks.grower, large)),
            run=self._over_the_run(),
        )
        for spike in outside:
            at, highest = words.place(spike.site[:2]), self.watch.stepper.spikes.highest
            memory["outside"] = Outside(process_bytes=highest, at=at)
        return memory


def _holder(blocks: list[Block]) -> Holder:
    top = max(blocks, key=lambda block: block.nbytes)
    site, saved = top.spot.site, [block for block in blocks if block.savers and block.is_new]
    roles = sorted(ROLES, key=lambda role: -total([b for b in blocks if b.role == role]))
    return Holder(
        file=site.file and shown(site.file),
        line=site.line,
        bytes=total(blocks),
        saved_bytes=total(saved),
        role=roles[0],
        keeper=top.keeper if top.role in ("data", "other") or not top.what else "",
    )


def _over_the_step(window: Window) -> dict[str, list[int]]:
    """By role. Each point is the highest moment of its stretch."""
    curve = window.curve()
    stretches = np.array_split(np.arange(len(curve)), min(_POINTS, len(curve)))
    moments = [stretch[curve[stretch].argmax()] for stretch in stretches]
    of_role = {
        role: replace(window, blocks=[b for b in window.blocks if b.role == role]) for role in ROLES
    }
    return {role: part.curve()[moments].tolist() for role, part in of_role.items() if part.blocks}


def described(
    peak: Peak,
    device: str,
    wastes: Sequence[Waste],
    growth_bytes: int = 0,
    growing: Sequence[Grower] = (),
    run: Sequence[tuple[int, int]] = (),
) -> Memory:
    spot = peak.window.spot_at(peak.moment)
    return Memory(
        device=device,
        peak_bytes=total(peak.held),
        peak_phase=spot.phase,
        peak_at=words.place(spot.site[:2]) if spot != NOWHERE else "",
        process_bytes=peak.window.process_bytes,
        growth_bytes=growth_bytes,
        roles={role: total([b for b in peak.held if b.role == role]) for role in ROLES},
        lines=list(map(_holder, findings.by_line(peak.held)[:_MOST_LINES])),
        growing=list(growing),
        findings=[
            MemoryFinding(
                cause=waste.cause,
                file=waste.site.file and shown(waste.site.file),
                line=waste.site.line,
                bytes=waste.nbytes,
                evidence=waste.evidence,
                fix=waste.fix,
                steps=waste.steps,
            )
            for waste in sorted(wastes, key=lambda waste: -waste.nbytes)
        ],
        step=_over_the_step(peak.window),
        run=list(run),
    )
