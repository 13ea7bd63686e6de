base: jacrev
compile: true
