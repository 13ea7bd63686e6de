"""Writes api.md from the docstrings."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import gradclock
from gradclock import functions
from gradclock.methods.layerwise.samples import SampleGradients

PARTS: dict[str, list[Any]] = {
    "Measuring": ["run", "explain", "tune", "compare", "observe", "load", "Result", "Workload"],
    "Functions for your own code": [
        *("gradient", "input_gradient", "per_sample", "per_sample_norm", "sample_gradients"),
        *("clipped_sum", "hvp", "jacobian", "arrange"),
    ],
    "What those functions return": [
        functions.GradientFunction,
        SampleGradients,
        functions.ClippedSum,
    ],
    "Errors and guards": ["BadInput", "Unsupported", "forbid_scalar_reads", "ScalarReadError"],
}
assert {*gradclock.__all__} <= {name for names in PARTS.values() for name in names}


def _arguments(thing: Any) -> str:
    given = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return str(inspect.Signature(bare)).replace("<factory>", "{}")


def _section(thing: Any) -> Iterator[str]:
    yield f"### `{thing.__name__}`"
    if inspect.isfunction(thing) or thing is gradclock.Workload:
        yield f"`gradclock.{thing.__name__}{_arguments(thing)}`"
    text, _, example = inspect.cleandoc(thing.__doc__).partition(">>> ")
    yield text.strip()
    if example:
        yield (
            "<!-- not run: a fragment -->\n```python\n" + re.sub("(?m)^>>> ", "", example) + "\n```"
        )
    members = []
    for name, member in vars(thing).items() if inspect.isclass(thing) else ():
        is_value = isinstance(member, property | cached_property)
        if not name.startswith("_") and (is_value or inspect.isfunction(member)) and member.__doc__:
            called = "" if is_value else _arguments(member)
            members.append(f"- `.{name}{called}`: {' '.join(member.__doc__.split())}")
    yield "\n".join(members)


def page() -> str:
    blocks = ["# The Python API", "`make publish` builds this page from the docstrings."]
    for title, things in PARTS.items():
        blocks.append(f"## {title}")
        for thing in things:
            blocks += _section(getattr(gradclock, thing) if isinstance(thing, str) else thing)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
