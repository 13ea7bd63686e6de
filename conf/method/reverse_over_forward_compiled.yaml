base: reverse_over_forward
compile: true
