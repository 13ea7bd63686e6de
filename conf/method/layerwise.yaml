target: gradclock.methods.verified:layerwise
quantities: [per_sample, per_sample_norm, clipped_sum]
order: 30
checks_itself: true
listed_with: [_compiled, _graph, _compiled_graph]
