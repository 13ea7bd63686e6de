base: forward_over_reverse_compiled
graph: true
