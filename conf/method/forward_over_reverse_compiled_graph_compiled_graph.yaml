base: forward_over_reverse_compiled_graph
compile: true
graph: true
