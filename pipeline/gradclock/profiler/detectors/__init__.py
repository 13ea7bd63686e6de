"""A detector per cause: a function from the evidence to the clues that it sees.

Each knows one mistake, and so names a sharper cause and fix than the measure of its kind.
"""

from gradclock.profiler.detectors import host, loops, operands, settings
from gradclock.profiler.ranks.clues import between_ranks

DETECTORS = (
    loops.select_in_loop,
    loops.cat_in_loop,
    loops.inplace_write_loop,
    loops.growing_graph,
    operands.dense_embedding,
    operands.strided_operand,
    operands.broadcast_matmul,
    operands.memory_format,
    settings.denormals,
    settings.float64,
    settings.anomaly_mode,
    host.scalar_reads,
    host.waits,
    host.vmap_fallback,
    host.recompilation,
    between_ranks,
)
