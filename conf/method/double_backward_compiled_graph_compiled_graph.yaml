base: double_backward_compiled_graph
compile: true
graph: true
