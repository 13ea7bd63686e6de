name: physics
question: What does compiling give a loss with a Laplacian?
grids:
  - {workload: poisson, method: [backward, autograd, autograd_compiled], batch_size: [128, 1024, 8192]}
