base: autograd
compile: true
