base: double_backward
compile: true
