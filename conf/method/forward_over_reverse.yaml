target: gradclock.methods.hvp:ForwardOverReverse
quantities: [hvp]
order: 20
listed_with: [_compiled, _graph, _compiled_graph]
