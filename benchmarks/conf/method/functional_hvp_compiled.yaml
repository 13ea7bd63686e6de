base: functional_hvp
compile: true
