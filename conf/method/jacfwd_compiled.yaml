base: jacfwd
compile: true
