"""The lines of Python that do what a case did."""

import re

from gradclock import plugins
from gradclock.report.view import View, axis_text
from gradclock.results.records import Row

_WEIGHTS = "[p for p in model.parameters() if p.requires_grad]"
_FUNCTIONS = {"gradient", "input_gradient", "per_sample", "per_sample_norm", "clipped_sum"}
_FUNCTIONS |= {"hvp", "jacobian"}
_SIGNATURES = {"hvp": ("model, {}", "inputs, targets, vector"), "jacobian": ("model", "inputs")}
_SWITCHES = {
    "tf32": ["torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True"],
    "fp32": [
        'torch.set_float32_matmul_precision("highest")',
        "torch.backends.cudnn.allow_tf32 = False",
    ],
}


def _computing(view: View, row: Row, arrange: str) -> tuple[str, str]:
    """A template, and what stands for its `{loss}`: the part that runs the model."""
    method, by_input = view.methods[row.method], row.quantity == "input_gradient"
    known = (run.meta["workloads"].get(row.workload) for run in view.runs)
    workload = next(filter(None, known))
    loss, lone_input = workload["loss"], workload["lone_input"]
    if method["own"]:
        return "gradients = {loss}", f"methods[{method['base']!r}](model, inputs, targets)"
    if method["usage"] and (lone_input or not by_input):
        text = method["usage"].strip().replace("{leaves}", "inputs" if by_input else _WEIGHTS)
        text = text.replace("{item}", workload.get("item") or "inputs, targets")
        if "{arrange}" in text and (parts := workload.get("parts")):
            arrange = arrange.replace("inputs, targets", parts)
        return ("inputs.requires_grad_()\n" if by_input else "") + text.replace(
            "{arrange}", arrange
        ), loss
    if row.quantity not in _FUNCTIONS:
        return "", ""
    loss_fn = "loss_fn" if loss.startswith("loss_fn") else "None"
    given, own = view.meta.get("settings", {}), plugins.settings(row.quantity)
    settings = "".join(f"{name}={value!r}, " for name, value in given.items() if name in own)
    options = f'{settings}method="{row.method}"' + (
        ", reuse_buffers=True" if method["captured"] else ""
    )
    takes, call = _SIGNATURES.get(row.quantity, ("model, {}", "inputs, targets"))
    build = f"compute = gradclock.{row.quantity}({takes.format(loss_fn)}, {options})"
    return build + "\nresult = {loss}", f"compute({call})"


def snippet(view: View, row: Row) -> str:
    lines = []
    if row.args and "args" in view.axes:
        lines.append(f"# build the model with {axis_text('args', row.args)}")
    if "threads" in view.axes:
        lines.append(f"torch.set_num_threads({row.threads})")
    lines += _SWITCHES.get(row.precision, [])
    layout = f', layout="{row.layout}"' if row.layout != "as_built" else ""
    arrange = f"gradclock.arrange(model, inputs, targets{layout})"
    template, running = _computing(view, row, arrange)
    if layout and template and "gradclock.arrange(" not in template:
        lines.append(f"inputs, targets = {arrange}")
    if row.precision == "bf16":
        kind = row.device.partition(":")[0]
        autocast = f'with torch.autocast("{kind}", torch.bfloat16):'
        template = re.sub(r"(?m)^( *)(.*\{loss\})", rf"\1{autocast}\n\1    \2", template)
    return "\n".join([*lines, template.replace("{loss}", running)]).strip()
