base: vmap
compile: true
graph: true
