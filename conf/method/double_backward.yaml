target: gradclock.methods.hvp:DoubleBackward
quantities: [hvp]
order: 10
listed_with: [_compiled, _graph, _compiled_graph]
