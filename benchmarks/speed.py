"""The races against other libraries, and their tables. Arguments name the parts to run."""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from gradclock.report import units
from gradclock.report.view import View, grouped
from gradclock.results import files
from gradclock.results.records import Row

HERE = Path(__file__).resolve().parent
MODELS = ["small_mlp", "wide_mlp", "cnn", "transformer"]
HEAD = [f"`{model}`" for model in MODELS]
EAGER_PEERS = {"vmap", "opacus_hooks", "opacus_expanded", "backpack"}
OPACUS = ["opacus_ghost", "opacus_hooks"]
TRANSFORMERS = {
    "gpt2",
    "llama",
    "llama_lora",
    "bert_classifier",
    "t5",
    "vit",
    "distilgpt2",
    "minilm",
}
PRODUCT_PEERS = "functional_hvp", "curvlinops"
SECOND_ORDER = ["products", "plain_norms", "jacobians", "physics"]
ON_A_GPU = ["gpu", "full_size"]
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def run(part: str, out: Path) -> None:
    def pin() -> None:  # so that JAX, too, has one thread
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    words = [*PARTS[part][0].split(), f"out={out / part}"]
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | (TUNED if part == "allocator" else {})
    subprocess.run(
        [sys.executable, "-m", "gradclock", "run", *words],
        check=True,
        env=os.environ | variables,
        stdout=sys.stderr,
        preexec_fn=None if part in ("cores", *ON_A_GPU) else pin,
        cwd=HERE,
    )


def table(title: str, head: list[str], lines: dict[str, list[str]]) -> str:
    rows = [[title, *head], ["---", *["--:"] * len(head)], *([k, *v] for k, v in lines.items())]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def spread(view: View, top: Row, bottom: Row) -> str:
    ratio = view.ratio(top, bottom)
    return f"{units.number(ratio.value)} ({units.number(ratio.low)}–{units.number(ratio.high)})"


def entrant(row: Row) -> str:
    """A method competes with the best of its settings and layouts."""
    return row.method.replace("_math", "").replace("_save_memory", "")


def best(view: View, rows: list[Row], names: Iterable[str]) -> Row | None:
    entries = [row for row in rows if row.ok and entrant(row) in names]
    return min(entries, key=lambda row: view.ratio(row, entries[0]).value, default=None)


def cost(view: View, rows: list[Row], name: str) -> str:
    if row := best(view, rows, [name]):
        return units.number(view.ratio(row, best(view, rows, ["backward"])).value)
    return next((row.status for row in rows if entrant(row) == name), "")


def race(title: str, view: View) -> Iterator[str]:
    for (device,), rows in grouped(view.rows, "device").items():
        models = list(grouped(rows, "workload").values())
        names = [name for name in dict.fromkeys(map(entrant, rows)) if name != "backward"]
        wholes = [units.seconds(best(view, model, ["backward"]).median_s) for model in models]
        lines = {"batch gradient": [*wholes, ""]}
        lines |= {f"`{name}`": [*(cost(view, m, name) for m in models), ""] for name in names}
        leads = {"lead, eager": (EAGER_PEERS, ["auto"])}
        if "layerwise_compiled" in names:
            leads["lead, both may compile"] = (
                EAGER_PEERS | {name for name in names if name.startswith("vmap")},
                [name for name in names if name.startswith(("auto", "layerwise"))],
            )
        for name, sides in leads.items():
            pairs = [[best(view, model, side) for side in sides] for model in models]
            mean = geometric_mean(view.ratio(*pair).value for pair in pairs)
            lines[f"**{name}**"] = [*(spread(view, *pair) for pair in pairs), f"**{mean:.2f}**"]
        head = [f"`{model[0].workload}`" for model in models]
        yield table(f"{title}, {device}", [*head, "geometric mean"], lines)


def norms(view: View) -> Iterator[str]:
    pairs = [
        [best(view, view.find(workload=model), [name]) for name in ("auto", "backward")]
        for model in MODELS
    ]
    lines = {
        "time": [spread(view, *pair) for pair in pairs],
        "memory": [units.number(ours.peak_bytes / whole.peak_bytes) for ours, whole in pairs],
    }
    yield table("Norms, in batch gradients", HEAD, lines)


def scaling(view: View) -> Iterator[str]:
    pairs = [view.find(workload=model, method="auto")[::-1] for model in MODELS]
    lines = {
        "time": [spread(view, *pair) for pair in pairs],
        "memory": [units.number(large.peak_bytes / small.peak_bytes) for large, small in pairs],
        "the batch gradient's time": [
            spread(view, *view.find(workload=m, method="backward")[::-1]) for m in MODELS
        ],
    }
    yield table("Ten times the batch, `auto`", HEAD, lines)


def against(view: View, title: str, quantity: str, peers: list[str], in_full: bool) -> str:
    """A line for each model: our cost, the peers', and our lead over the best of them."""
    lines, costs = {}, []
    for (model,), rows in grouped(view.rows, "workload").items():
        rows = [row for row in rows if row.quantity in (quantity, "gradient")]
        ours, whole, peer = (best(view, rows, names) for names in (["auto"], ["backward"], peers))
        if model in TRANSFORMERS:
            costs.append(view.ratio(ours, whole).value)
        more = ours.peak_bytes / whole.peak_bytes, ours.first_call_s / whole.median_s
        lines[f"`{model}`"] = [
            units.seconds(whole.median_s),
            spread(view, ours, whole),
            *(cost(view, rows, name) for name in peers),
            spread(view, peer, ours) if peer else "",
            *map(units.number, more if in_full else ()),
        ]
    head = ["batch gradient", "`auto`", *(f"`{name}`" for name in peers), "lead"]
    if in_full:
        head += ["memory", "first call"]
    if costs:
        name = "geometric mean" if len(costs) == len(lines) else "the first six, geometric mean"
        lines[f"**{name}**"] = ["", f"**{geometric_mean(costs):.2f}**", *[""] * (len(head) - 2)]
    return table(f"{title}, {view.rows[0].device}", head, lines)


def clipped(title: str, view: View) -> Iterator[str]:
    yield against(view, title, "clipped_sum", OPACUS, in_full=True)


def real(view: View) -> Iterator[str]:
    yield from clipped("Clipped sum", view)
    yield against(view, "Dense gradients", "per_sample", ["vmap", "loop"], in_full=False)


def growth(view: View) -> Iterator[str]:
    lines = {}
    for model in view.values("workload"):
        (small, large), wholes = (view.find(workload=model, method=m) for m in ("auto", "backward"))
        lines[f"`{model}`"] = [
            spread(view, large, small),
            spread(view, *wholes[::-1]),
            units.number(large.peak_bytes / small.peak_bytes),
            units.number(large.peak_bytes / wholes[1].peak_bytes),
        ]
    head = ["time", "the batch gradient's time", "memory", "memory at 80, in batch gradients"]
    yield table("Clipped sum, 80 samples over 8", head, lines)


def products(view: View) -> Iterator[str]:
    models = list(grouped(view.rows, "workload").values())
    names = [name for name in dict.fromkeys(map(entrant, view.rows)) if name != "backward"]
    lines = {
        "batch gradient": [units.seconds(best(view, m, ["backward"]).median_s) for m in models]
    }
    lines |= {f"`{name}`": [cost(view, model, name) for model in models] for name in names}
    for title, compiled in (("eager", False), ("compiled", True)):
        alike = [n for n in names if view.methods[n]["compiled"] is compiled and n != "repeated"]
        ours = [name for name in alike if not name.startswith(PRODUCT_PEERS)]
        for peer in PRODUCT_PEERS:
            theirs = [name for name in alike if name.startswith(peer)]
            pairs = [(best(view, model, theirs), best(view, model, ours)) for model in models]
            if any(cells := [spread(view, *pair) if all(pair) else "" for pair in pairs]):
                lines[f"**lead over `{peer}`, {title}**"] = cells
    yield table("A product, in gradients", [f"`{model[0].workload}`" for model in models], lines)


def jacobians(view: View) -> Iterator[str]:
    lines, ways = {}, ["loop", "jacrev", "jacfwd"]
    for (size, args), rows in grouped(view.rows, "batch_size", "args").items():
        auto = best(view, rows, ["auto"])
        lines[f"{json.loads(args)['shape']}, batch {size}"] = [
            *(units.seconds(best(view, rows, [way]).median_s) for way in ways),
            next(f"`{way}`" for way in ways if f"chose {way}" in auto.note),
            spread(view, auto, best(view, rows, ways)),
        ]
    head = [*(f"`{way}`" for way in ways), "`auto` chose", "its time over the best's"]
    yield table("Inputs to outputs", head, lines)


def physics(view: View) -> Iterator[str]:
    lines = {}
    for (size,), rows in grouped(view.rows, "batch_size").items():
        eager, compiled = (
            best(view, rows, n) for n in (["backward", "autograd"], ["autograd_compiled"])
        )
        times = eager.median_s, compiled.median_s, compiled.first_call_s
        lines[f"{size:,}"] = [*map(units.seconds, times), spread(view, eager, compiled)]
    yield table("Points", ["eager", "compiled", "compiling", "speed-up"], lines)


PARTS = {
    "race": ("study=speed seconds=2 device=cpu", partial(race, "One thread")),
    "cores": ("study=speed size=eager device=cpu", partial(race, "All cores")),
    "allocator": ("study=speed size=eager device=cpu", partial(race, "Tuned allocator")),
    "others": ("study=others size=eager device=cpu", partial(race, "Other models")),
    "norms": ("study=norms size=eager device=cpu", norms),
    "scaling": ("study=scaling device=cpu", scaling),
    "real": ("study=real workers=5 device=cpu", real),
    "pretrained": ("study=pretrained workers=5 device=cpu", partial(clipped, "Pretrained")),
    "overhead": ("study=overhead workers=5 device=cpu", partial(clipped, "Little to save")),
    "growth": ("study=growth workers=5 device=cpu", growth),
    "products": ("study=products seconds=2 device=cpu", products),
    "plain_norms": ("study=plain_norms seconds=1 workers=5 device=cpu", products),
    "jacobians": ("study=jacobians seconds=1 device=cpu", jacobians),
    "physics": ("study=physics seconds=2 device=cpu", physics),
    "full_size": ("study=full_size seconds=2 device=cuda", partial(clipped, "Clipped sum")),
    "gpu": ("study=speed seconds=2 device=cuda", partial(race, "One GPU")),
}


def tables(folder: Path) -> list[str]:
    """Of the part that the folder is named after."""
    return list(PARTS[folder.name][1](View(files.load(folder))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=list(PARTS)[: -len(ON_A_GPU)], help=", ".join(PARTS)
    )
    parser.add_argument("--out", type=Path, default="../outputs/benchmarks")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for part in given.parts:
        run(part, given.out)
        print(*tables(HERE / given.out / part), sep="\n\n", end="\n\n", flush=True)
