"""The parts of a pass's time, and which finding has each. No part is counted twice."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gradclock.results.findings import FLOOR, UNEXPLAINED, Finding

LEAST_SHARE_LEFT = 0.1
# A detector may know better what these stand for, in this order.
_VAGUE = (UNEXPLAINED, "slow_kernel", "python", "overhead", FLOOR)


class Site(NamedTuple):
    file: str
    line: int
    module: str
    occasion: tuple[str, int] | None = None  # a line that only some steps run, and that led here


class Spot(NamedTuple):
    """Where time goes: a site, in a phase, and in backward an autograd node's kind."""

    site: Site
    phase: str
    node: str = ""


@dataclass
class Charge:
    site: Site
    kind: str
    share: float


class Proof(Enum):
    """When a suspect counts as a finding only if a fix for it proves faster."""

    NEVER = auto()
    IF_TRIED = auto()
    ALWAYS = auto()  # it is a guess


@dataclass
class Suspect:
    """A possible finding. A kind's measure gives its `charges`, and a detector its `sites`."""

    finding: Finding
    sites: frozenset[Site]
    charges: Sequence[Charge]
    proof: Proof = Proof.NEVER
    fixes: Sequence[str] = ()  # the names of those that may mend it
    is_specific: bool = False  # whether its own advice comes before theirs
    was_tried: bool = False
    is_hidden: bool = False  # so that it comes after the others, as behind a slower loader

    @property
    def stands(self) -> bool:
        needs_proof = self.proof is Proof.ALWAYS or (
            self.proof is Proof.IF_TRIED and self.was_tried
        )
        return bool(self.finding.confirmed_speedup) or not needs_proof


def claim(suspect: Suspect, charges: Sequence[Charge]) -> Charge:
    """Take a detector's time out of the charges at its sites, and return it as one."""
    finding, taken = suspect.finding, 0.0
    there = [charge for charge in charges if charge.site in suspect.sites]
    # A setting slows other waste down, and does not explain it.
    measured = ("zeros", "inflated", "unused", "repeated") if finding.kind != "setting" else ()
    others = [charge.kind for charge in there] if finding.cause == "slow_rank" else []
    for kind in dict.fromkeys((*others, finding.kind, *measured, *_VAGUE)):
        alike = [charge for charge in there if charge.kind == kind]
        held = sum(charge.share for charge in alike)
        whole = kind == finding.kind and finding.share > held / 2  # one cause, measured twice
        amount = held if whole else min(held, max(0, finding.share - taken))
        for charge in alike if held else ():
            charge.share *= 1 - amount / held
        taken += amount
    return Charge(Site(finding.file, finding.line, finding.module), finding.kind, taken)


def by_kind(charges: Iterable[Charge]) -> dict[str, float]:
    shares = defaultdict[str, float](float)
    for charge in charges:
        shares[charge.kind] += charge.share
    return {k: share for k, share in sorted(shares.items(), key=lambda item: -item[1]) if share}


def settle(suspects: list[Suspect], rest: list[Charge]) -> tuple[list[Finding], dict[str, float]]:
    """The findings by their time at stake, and all the time by kind.

    A detector knows more than a kind's measure, so what it explains is no longer that measure's.
    """
    charges = [*rest, *(charge for suspect in suspects for charge in suspect.charges)]
    standing = [suspect for suspect in suspects if suspect.stands]
    claimed = [claim(suspect, charges) for suspect in standing if not suspect.charges]
    findings = []
    for finding, own in ((suspect.finding, suspect.charges) for suspect in standing):
        if own and not finding.confirmed_speedup:
            finding["share"] = sum(charge.share for charge in own)
        if not own or finding.share >= LEAST_SHARE_LEFT or finding.confirmed_speedup:
            findings.append(finding)
    hidden = [s.finding for s in standing if s.is_hidden and not s.finding.confirmed_speedup]
    findings.sort(key=lambda finding: (finding in hidden, -finding.share))
    return findings, by_kind(charges + claimed)
