"""`gradclock report`: a front page, a page for each result, Markdown, figures and metrics."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gradclock.errors import BadInput
from gradclock.report.changes import changes
from gradclock.report.pages import Page, fill
from gradclock.report.studies import STUDIES
from gradclock.report.view import View
from gradclock.results import files
from gradclock.results.records import Run

_MANIFEST = ".gradclock-report.json"  # the files that we wrote, and so may replace


def _written_before(out: Path) -> set[str]:
    try:
        names = json.loads((out / _MANIFEST).read_text())
    except (OSError, ValueError):
        return set()
    return {name for name in names if (out / name).resolve().is_relative_to(out.resolve())}


def write(runs: Sequence[Run], out: Path) -> dict[str, Page]:
    """Returns each run's page, by the run's id."""
    files.require_writable(out)
    order = {name: index for index, name in enumerate(STUDIES)}
    views = sorted(View.of(runs), key=lambda view: order.get(view.meta["study"], len(order)))
    pages = [Page(view, ("svg", "pdf")) for view in views]
    uses = Counter(["index", "readme"])
    for page in pages:
        uses[page.slug] += 1
        if uses[page.slug] > 1:
            page.slug += f"-{uses[page.slug]}"
    changed = changes(views)
    contents: dict[str, str | bytes] = {}
    for page in pages:
        contents[f"{page.slug}.html"] = fill("report.html", pages=[page], changes=[], linked=True)
        contents[f"{page.slug}.md"] = fill("page.md", page=page)
        contents |= {
            f"{f['name']}.{kind}": data for f in page.figures for kind, data in f["files"].items()
        }
    front = {"pages": pages, "changes": changed}
    contents["index.html"] = (
        fill("index.html", **front) if len(pages) > 1 else contents[f"{pages[0].slug}.html"]
    )
    contents["README.md"] = fill("index.md", **front)
    metrics = {
        page.slug: {k: float(f"{v:.4g}") for k, v in page.answer.metrics.items()} for page in pages
    }
    contents["metrics.json"] = files.to_json(metrics)
    ours = _written_before(out)
    if foreign := [name for name in contents if name not in ours and (out / name).exists()]:
        raise BadInput(
            f"out={out} holds a {foreign[0]} that gradclock did not write. Choose another out=."
        )
    listing = {_MANIFEST: files.to_json(sorted(contents))}
    stale = [out / name for name in ours - contents.keys()]
    files.write_files({out / name: text for name, text in (listing | contents).items()}, stale)
    return {run.meta["id"]: page for page in pages for run in page.view.runs}
