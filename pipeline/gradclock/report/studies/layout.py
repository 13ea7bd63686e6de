"""Can the way tensors lie in memory make the GPU slower than the CPU?"""

from gradclock.report import plots, units
from gradclock.report.view import Answer, Plot, View
from gradclock.results.records import Row

_CLIFF = 2.0


def _against_the_cpu(view: View, device: str, worst: Row, reader: Row | None) -> str:
    if device == "cpu":
        alone = view.values("device") == ["cpu"]
        return " No GPU took part, so this run cannot set one against the CPU." * alone
    healthy = view.one(device="cpu", workload="pointnet", layout="contiguous")
    cases = {"Its worst layout": worst, "With element-wise reads it": reader}
    return "".join(
        f" {name} is {view.versus(row, healthy, 'the healthy model on the CPU')}."
        for name, row in cases.items()
        if row and healthy
    )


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
    kind = (
        "a cliff" if ratio.low > _CLIFF else "no cliff" if ratio.high < _CLIFF else "no clear cliff"
    )
    text = (
        f"On {device}, a view alone is {kind}: for PointNet, {worst.layout} input is "
        f"{view.versus(worst, plain, 'contiguous input')}."
    )
    metrics = {"worst_view_ratio": ratio.value}
    if reader := view.one(device=device, workload="pointnet_elementwise"):
        metrics["elementwise_ratio"] = view.ratio(reader, plain).value
        text += (
            f" A backward that makes {reader.scalar_reads or 0:,} element-wise reads is "
            f"{view.versus(reader, plain, 'the healthy one')}."
        )
    first, last = (
        view.one(device=device, workload="cnn", layout=x) for x in ("contiguous", "channels_last")
    )
    if first and last:
        metrics["channels_last_ratio"] = view.ratio(last, first).value
        text += (
            f" For the CNN, channels_last is {view.versus(last, first, 'contiguous')}, and "
            f"converting a batch takes {units.seconds(last.convert_s, 2)}."
        )
    return Answer(text + _against_the_cpu(view, device, worst, reader), metrics)


def figures(view: View) -> list[Plot]:
    return [plots.grid(view, view.ok), plots.phases(view, view.ok)]
