"""Work between the training steps: validation, and whatever else only some steps do."""

from collections.abc import Iterator

from gradclock.profiler import advice, words
from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import OCCASIONAL, Clue, grouped
from gradclock.profiler.ledger import Ledger, clue
from gradclock.results.findings import UNEXPLAINED


def _start(spot: Spot) -> Site:
    """The line that led to it."""
    return Site(*spot.site.occasion, "", spot.site.occasion) if spot.site.occasion else spot.site


def validation(book: Ledger) -> Iterator[Clue]:
    wall = {spot: s for spot, s in book.seen.wall.items() if book.validates(spot)}
    indices = [i for i in book.open if book.validates(book.ops[i].spot)]
    charges = book.charge("validation", dict.fromkeys(indices, 0))
    charges += book.charge_outside("validation", [spot for spot in wall if spot in book.outside])
    if not any(charge.share for charge in charges):
        return

    def spent(spots: list[Spot]) -> float:
        return sum(wall[spot] for spot in spots)

    site = _start(max(grouped(wall, _start), key=spent)[0])
    inner = max(grouped(wall, lambda spot: spot.site[:2]), key=spent)
    evidence = "The model runs here without being trained."
    if inner[0].site[:2] != site[:2]:
        share = spent(inner) / sum(wall.values())
        evidence += f" {share:.0%} of that time is at {words.line(inner[0].site, site)}."
    fix = (
        f"If it only measures, do that less often{advice.less_often(site)}, or on fewer samples, "
        "in larger batches. Metrics of the training set can be gathered as it trains. If it acts, "
        "labels or picks samples, any such cut changes training."
    )
    yield clue(site, charges, evidence, fix)


def collectives(book: Ledger) -> Iterator[Clue]:
    """Starting one, as DDP does in backward. The ranks' own clues tell of the exchange."""
    indices = [i for i in book.open if book.ops[i].collective]
    book.uncharged += book.charge("communication", dict.fromkeys(indices, 0))
    return iter(())


def unrecorded(book: Ledger) -> Iterator[Clue]:
    """Occasions whose operators were not seen, so that their kind is not known."""
    seen = book.seen.trace.functions
    spots = [spot for spot in book.outside if spot.phase == OCCASIONAL and spot not in seen]
    for alike in grouped(spots, lambda spot: spot.site.occasion):
        yield clue(
            _start(alike[0]),
            book.charge_outside(UNEXPLAINED, alike),
            "Its operators were not recorded, so what it does is not known.",
            "If it only logs or checks, do it less often.",
            cause="rare_work",
        )
