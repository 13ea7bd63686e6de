base: vmap
compile: true
