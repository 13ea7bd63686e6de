base: reverse_over_forward_compiled_graph
compile: true
graph: true
