"""A measure per kind of waste: a function that charges its part of the ledger, and yields clues."""

from gradclock.profiler.kinds import inflated, outside, overhead, slow_kernel, unused, zeros

# An operator goes to the first that wants it.
MEASURES = (
    unused.unread_gradients,
    zeros.ignored_results,
    zeros.mostly_zero,
    overhead.loops,
    overhead.repeats,
    inflated.inflated,
    slow_kernel.slow_kernels,
    outside.loader,
    outside.transfer,
    outside.optimizer,
    outside.saving,
    outside.python,
    outside.occasional,
    overhead.launches,
)
