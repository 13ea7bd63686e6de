"""How plots look, and turning one into SVG or PDF."""

import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradclock.report.view import Plot

INK, RULE, PAPER = "#1f2328", "#d0d7de", "#ffffff"
# Okabe and Ito's colours and some of Paul Tol's, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, RED, SKY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
)
GREY, OLIVE, PURPLE, TEAL = "#8a8a8a", "#999933", "#aa4499", "#44aa99"
_METHODS = {
    "backward": GREY, "autograd": BLUE, "func": ORANGE, "microbatch": PINK, "forward_mode": OLIVE,
    "manual": GREEN, "loop": RED, "vmap": SKY, "layerwise": GREEN, "ghost": PURPLE, "auto": TEAL,
    "dataloader": RED, "resident": BLUE, "opacus_hooks": ORANGE, "opacus_expanded": OLIVE,
    "backpack": PINK, "double_backward": BLUE, "forward_over_reverse": ORANGE,
    "reverse_over_forward": PURPLE, "repeated": GREEN, "jacrev": BLUE, "jacfwd": ORANGE,
    "torch_compile": RED, "script": BLUE,
}  # fmt: skip
PHASE_COLOURS = {
    "data": RED, "transfer": PINK, "forward": SKY, "backward": BLUE, "optimizer": ORANGE,
    "other": OLIVE, "occasional": OLIVE, "validation": GREEN, "rest": GREY,
    "communication": PURPLE,
}  # fmt: skip
ROLE_COLOURS = {
    "weights": GREY, "gradients": BLUE, "optimizer": ORANGE, "activations": SKY, "data": RED,
    "other": OLIVE,
}  # fmt: skip
SERIES = BLUE, ORANGE, GREEN, PINK, RED, SKY
MARKERS = "osD^vP*X<>"
_SETTINGS: Any = {
    "font.size": 9.5, "svg.fonttype": "none", "svg.hashsalt": "gradclock", "text.parse_math": False,
    "font.family": "sans-serif", "font.sans-serif": ["DejaVu Sans", "Verdana"], "pdf.fonttype": 42,
    "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True,
    "grid.color": RULE,
    "text.color": INK, "axes.labelcolor": INK, "axes.edgecolor": INK, "xtick.color": INK,
    "ytick.color": INK, "legend.frameon": False, "axes.facecolor": "none", "grid.linewidth": 0.6,
}  # fmt: skip


def colour(base: str) -> str:
    """One colour for a method everywhere; its compiled and captured forms share it."""
    return _METHODS.get(base) or (PURPLE, TEAL, OLIVE, RED)[zlib.crc32(base.encode()) % 4]


@contextmanager
def drawn(plot: Plot) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has other fonts
        figure = Figure((6.8, plot.height), layout="constrained")
        plot.draw(figure)
        yield figure


def render(plot: Plot, *kinds: str) -> list[bytes]:
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    files = [io.BytesIO() for _ in kinds]
    with drawn(plot) as figure:
        for kind, file in zip(kinds, files, strict=True):
            figure.savefig(file, format=kind, metadata=undated[kind], facecolor=PAPER)
    return [file.getvalue() for file in files]


def inline(svg: bytes) -> str:
    """The SVG for a page, taking its ink and paper from the page's theme."""
    text = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", svg.decode(), flags=re.DOTALL)
    for fixed, name in ((INK, "ink"), (RULE, "rule"), (PAPER, "paper")):
        text = text.replace(f": {fixed}", f": var(--{name})")
    return text[text.index("<svg") :]
