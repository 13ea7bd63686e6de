base: double_backward_compiled
graph: true
