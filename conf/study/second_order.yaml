name: second_order
question: What do second derivatives and Jacobians cost?
compare_by: [workload, args]  # each shape of Jacobian has its own baseline
grids:
  - workload: wide_mlp
    quantity: hvp
    method: [double_backward, forward_over_reverse, reverse_over_forward, repeated]
    smoke: {workload: small_mlp, method: double_backward, batch_size: 4}
  - {workload: wide_mlp, quantity: hvp, method: double_backward_compiled, smoke: null}
  - workload: [cnn, transformer]
    quantity: hvp
    method: [double_backward, forward_over_reverse, reverse_over_forward, repeated]
    batch_size: 8
    full:
      batch_size: 64
      method: [double_backward, forward_over_reverse, reverse_over_forward, repeated, double_backward_compiled]
    smoke: null
  - workload: [wide_mlp]
    quantity: hvp
    device: cuda
    method: [double_backward_graph, double_backward_compiled_graph]
    smoke: null
  - workload: field
    quantity: jacobian
    method: [loop, jacrev, jacfwd]
    args: {shape: [128 to 4, 64 to 16, 32 to 32, 16 to 64, 4 to 128]}
    full: {batch_size: 256}
    smoke: {method: [jacrev, jacfwd], batch_size: 2, args: {shape: [4 to 2]}}
  - workload: poisson
    method: [backward, autograd_compiled]
    full: {batch_size: 8192}
    smoke: null
  - {workload: poisson, device: cuda, method: autograd_compiled_graph, full: {batch_size: 8192}, smoke: null}
