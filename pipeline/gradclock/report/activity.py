"""What a trace shows of the host and the device, as words, tables and a timeline."""

from typing import Any

import numpy as np

from gradclock.report import style, units
from gradclock.report.view import Plot
from gradclock.results.findings import IDLE_CAUSES, Explanation

_LEAST_SHARE = 0.005
_COLOURS = style.PHASE_COLOURS | {"waiting": style.GREY}
Row = tuple[str, float, str]  # a name, its share of a step, and what it is


def idle(explanation: Explanation) -> list[Row]:
    """The device's time: at work, and idle by each cause."""
    if "device_busy" not in explanation:
        return []
    shares = explanation["idle"].items()
    return [
        ("busy", explanation["device_busy"], "a kernel or a copy runs"),
        *((cause, s, f"idle: {IDLE_CAUSES[cause]}") for cause, s in shares if s >= _LEAST_SHARE),
    ]


def operators(explanation: Explanation, most: int = 10) -> list[Row]:
    costs = explanation.get("operators", [])[:most]
    return [(cost["name"], cost["share"], "") for cost in costs if cost["share"] >= _LEAST_SHARE]


def busy(explanation: Explanation) -> str:
    """A sentence, or nothing without a device."""
    if not (rows := idle(explanation)):
        return ""
    causes = ", ".join(f"{cause} {share:.0%}" for cause, share, _ in rows[1:])
    return f"The device works for {rows[0][1]:.0%} of a step." + (
        causes and f" It is idle for: {causes}."
    )


def origin(explanation: Explanation) -> str:
    """Of a stored trace."""
    steps, device = explanation["trace"]["steps"], explanation["trace"]["device"]
    device = device or ("a GPU" if explanation["on_gpu"] else "the host alone")
    return f"A trace of {device}" + (f", over {steps} steps" if steps > 1 else "")


def timeline(explanation: Explanation) -> Plot:
    step = explanation["timeline"]
    seconds, device = step["seconds"], step["device"]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        starts = [start for _, start in step["host"]]
        widths = np.diff([*starts, 1])
        for phase in (phase for phase in _COLOURS if phase in dict(step["host"])):
            own = [i for i, (other, _) in enumerate(step["host"]) if other == phase]
            bars = [(starts[i] * seconds, widths[i] * seconds) for i in own]
            axes.broken_barh(bars, (1, 0.8), facecolor=_COLOURS[phase], label=phase)
        if device:
            axes.stairs(
                0.8 * np.array(device),
                np.linspace(0, seconds, len(device) + 1),
                fill=True,
                color=style.GREEN,
            )
        axes.set_yticks([1.4, 0.4][: 1 + bool(device)], ["host", "device busy"][: 1 + bool(device)])
        axes.set(xlim=(0, seconds), ylim=(0 if device else 0.9, 1.9), xlabel="time in one step")
        axes.xaxis.set_major_formatter(lambda value, _: units.seconds(value, 2) if value else "0")
        figure.legend(loc="outside upper center", ncols=7, columnspacing=1, handlelength=1)

    caption = "One step: what the host does"
    caption += ", and how busy the device is meanwhile." if device else "."
    return Plot("timeline", caption, draw, 2.2 if device else 1.6)
