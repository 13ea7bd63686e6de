"""Filling the templates. Whatever a user named stays text, in HTML and in Markdown."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from gradclock.report import (
    activity,
    answers,
    changes,
    findings,
    memory,
    plots,
    ranks,
    style,
    table,
    units,
)
from gradclock.report.view import View
from gradclock.results.records import Run


def _markdown(value: Any) -> str:
    text = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&#$~]|(?<![a-z0-9])_|_(?![a-z0-9])", r"\\\g<0>", text)


def _prose(text: str) -> Markup:
    """For HTML, with what stands between backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("gradclock.report"),
        autoescape=lambda name: bool(name and name.endswith(".html")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "md": _markdown,
        "prose": _prose,
        "fenced": _fenced,
        "base64": lambda b: b64encode(b).decode(),
    }
    environment.globals |= {"units": units, "findings": findings, "activity": activity}
    environment.globals |= {"memory": memory, "ranks": ranks, "zip": zip}
    return environment


def fill(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


class Page:
    def __init__(self, view: View, kinds: Sequence[str] = ("svg",)) -> None:
        meta = view.meta
        self.view, self.kinds, self.meta = view, kinds, meta
        self.name = ", ".join(dict.fromkeys(run.meta["name"] for run in view.runs))
        self.slug = plots.slug(self.name)
        self.title = meta["question"] or self.name
        self.answer, self.cautions = answers.answer(view), table.cautions(view)
        self.columns, self.remarks = table.columns(view), table.remarks(view)
        self.machine = "; ".join(f"{k} {v}" for k, v in changes.circumstances(view).items())
        self.explanation = view.explanation
        if self.explanation and "trace" in self.explanation:  # it was recorded elsewhere
            self.machine = activity.origin(self.explanation)

    @cached_property
    def alone(self) -> str:
        """As one file of HTML."""
        return fill("report.html", pages=[self], changes=[], linked=False)

    @cached_property
    def figures(self) -> list[dict[str, Any]]:
        found = []
        for plot in answers.figures(self.view):
            files = dict(zip(self.kinds, style.render(plot, *self.kinds), strict=True))
            name = f"figures/{self.slug}-{plot.name}"
            found.append(
                {
                    "name": name,
                    "caption": plot.caption,
                    "is_of_memory": plot.name == memory.PLOT,
                    "files": files,
                    "svg": style.inline(files["svg"]),
                }
            )
        return found


def single_file(runs: Sequence[Run]) -> str:
    views = View.of(runs)
    return fill(
        "report.html", pages=list(map(Page, views)), changes=changes.changes(views), linked=False
    )


def fragment(runs: Sequence[Run]) -> str:
    """For a notebook: the answer, the table and the plots."""
    return fill("notebook.html", pages=list(map(Page, View.of(runs))))
