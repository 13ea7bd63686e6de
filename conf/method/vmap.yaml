target: gradclock.methods.vmap:vmap
quantities: [per_sample, per_sample_norm, clipped_sum]
order: 20
listed_with: [_compiled, _graph, _compiled_graph]
