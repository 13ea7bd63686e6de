"""A module per study: `answer(view, device)`, None where cases are lacking, and `figures(view)`."""

from types import ModuleType

from gradclock.report.studies import (
    autograd_overhead,
    batching,
    input_gradient,
    layout,
    per_sample,
    phases,
    second_order,
)

STUDIES: dict[str, ModuleType] = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        per_sample,
        batching,
        autograd_overhead,
        input_gradient,
        phases,
        layout,
        second_order,
    )
}
