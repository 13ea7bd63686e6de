base: reverse_over_forward_compiled
graph: true
