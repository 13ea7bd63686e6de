base: autograd
graph: true
