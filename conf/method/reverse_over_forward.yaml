target: gradclock.methods.hvp:ReverseOverForward
quantities: [hvp]
order: 30
listed_with: [_compiled, _graph, _compiled_graph]
