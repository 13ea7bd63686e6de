name: autograd_overhead
question: What does autograd cost over a hand-written gradient?
compare_by: [workload]  # the batch sizes take turns too, for the fit
grids:
  - workload: linear
    quantity: input_gradient
    method: [manual, backward, autograd, func]
    batch_size: [1, 10, 100, 1000]
    full: {batch_size: [1, 10, 100, 1000, 10000]}
    smoke: {method: [manual, autograd], batch_size: [1, 8]}
  - workload: linear
    quantity: input_gradient
    method: [autograd_compiled]
    batch_size: 100
    full: {batch_size: [1, 10, 100, 1000, 10000]}
    smoke: null
  - workload: linear
    quantity: input_gradient
    device: cuda
    method: [manual_graph, autograd_graph]
    batch_size: [1, 10, 100, 1000]
    full: {batch_size: [1, 10, 100, 1000, 10000]}
    smoke: null
