base: forward_over_reverse
compile: true
