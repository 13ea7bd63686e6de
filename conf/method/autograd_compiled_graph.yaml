base: autograd
compile: true
graph: true
