"""Can the way tensors lie in memory make the GPU slower than the CPU?"""

from gradclock.report import plots, units
from gradclock.report.view import Answer, Plot, View
from gradclock.results.records import Row

_SLIGHT, _CLIFF = 1.25, 2.0


def _against_the_cpu(view: View, device: str, worst: Row, reader: Row | None) -> list[str]:
    if device == "cpu":
        alone = view.values("device") == ["cpu"]
        return ["No GPU took part, so this run cannot set one against the CPU."] if alone else []
    healthy = view.one(device="cpu", workload="pointnet", layout="contiguous")
    cases = {"Its worst layout": worst, "With element-wise reads it": reader}
    return [
        f"{name} is {view.versus(row, healthy, 'the healthy model on the CPU')}."
        for name, row in cases.items()
        if row and healthy
    ]


def answer(view: View, device: str) -> Answer | None:
    plain = view.one(device=device, workload="pointnet", layout="contiguous")
    views = [
        r
        for r in view.find(device=device, workload="pointnet")
        if r.layout in ("permuted", "strided")
    ]
    if not plain or not views:
        return None
    worst = max(views, key=lambda row: view.ratio(row, plain).value)
    ratio = view.ratio(worst, plain)
    effect = "may or may not double the time"
    if not ratio.low <= _CLIFF <= ratio.high:
        effect = "more than doubles the time" if ratio.low > _CLIFF else "does not double the time"
    effect = "costs little or nothing extra" if ratio.high < _SLIGHT else effect
    points = [
        f"For PointNet, {worst.layout} input is {view.versus(worst, plain, 'contiguous input')}."
    ]
    metrics = {"worst_view_ratio": ratio.value}
    if reader := view.one(device=device, workload="pointnet_elementwise"):
        metrics["elementwise_ratio"] = view.ratio(reader, plain).value
        points.append(
            f"A backward that reads {reader.scalar_reads or 0:,} elements one at a time is "
            f"{view.versus(reader, plain, 'the healthy one')}."
        )
    first, last = (
        view.one(device=device, workload="cnn", layout=x) for x in ("contiguous", "channels_last")
    )
    if first and last:
        metrics["channels_last_ratio"] = view.ratio(last, first).value
        points.append(
            f"For the CNN, channels_last is {view.versus(last, first, 'contiguous')}. "
            f"Converting a batch takes {units.seconds(last.convert_s, 2)}."
        )
    points += _against_the_cpu(view, device, worst, reader)
    return Answer.of(f"On {device}, a permuted or strided view {effect}.", points, metrics)


def figures(view: View) -> list[Plot]:
    return [plots.grid(view, view.ok), plots.phases(view, view.ok)]
