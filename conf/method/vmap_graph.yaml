base: vmap
graph: true
