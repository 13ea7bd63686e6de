"""A measure per kind of waste: a function that charges its part of the ledger, and yields clues."""

from gradclock.profiler.kinds import (
    between,
    inflated,
    outside,
    overhead,
    repeated,
    slow_kernel,
    unused,
    zeros,
)

# An operator goes to the first that wants it.
MEASURES = (
    between.collectives,
    unused.unread_gradients,
    unused.unread_results,
    repeated.repeats,
    outside.saving,
    between.validation,
    zeros.mostly_zero,
    overhead.loops,
    inflated.inflated,
    slow_kernel.slow_kernels,
    outside.worker_restarts,
    outside.loader,
    outside.transfer,
    outside.optimizer,
    outside.python,
    between.unrecorded,
    overhead.launches,
)
