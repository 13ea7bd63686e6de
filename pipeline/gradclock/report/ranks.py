"""What several ranks spend a step on, as a table and in words."""

from gradclock.report import units
from gradclock.report.table import Cell, Column
from gradclock.results.findings import Explanation


def columns(explanation: Explanation) -> list[Column]:
    """A row for each rank, or no column for a lone one."""
    costs = explanation.get("ranks", [])
    found = [Column("rank", [Cell(str(each["rank"]), each["rank"]) for each in costs], True)]
    times = {
        "own work": [each["own_s"] for each in costs],
        "exchanging": [each["exchange_s"] for each in costs],
        "waiting": [each["waiting_s"] for each in costs],
    }
    for title, values in times.items():
        found.append(Column(title, [Cell(units.seconds(s, 2), s) for s in values], True))
    if any(peaks := [each["peak_bytes"] for each in costs]):
        found.append(Column("memory", [Cell(units.size(size), size) for size in peaks], True))
    return found if costs else []


def overview(explanation: Explanation) -> str:
    if not (costs := explanation.get("ranks")):
        return ""
    longest = max(costs, key=lambda each: each["waiting_s"])
    said = "were not seen to exchange anything"
    if longest["exchange_s"]:
        said = (
            f"spend {units.seconds(longest['exchange_s'], 2)} of a step on exchanges, and wait up "
            f"to {units.seconds(longest['waiting_s'], 2)} for each other"
        )
    whose = f"The lines and shares are those of rank {explanation['explained_rank']}."
    return f"Its {len(costs):,} ranks {said}. {whose}"
