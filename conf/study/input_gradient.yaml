name: input_gradient
question: What is the fastest gradient for the input image of a frozen CNN?
compare_by: [workload]  # the batch sizes take turns too, for the plots
grids:
  - workload: visualiser
    method: [backward, autograd]
    args: {frozen: false}
    batch_size: [1, 4]
    full: {batch_size: [1, 4, 16]}
    smoke: {method: backward, batch_size: 1}
  - workload: visualiser
    method: [backward, autograd, func]
    layout: [as_built, channels_last]
    args: {frozen: true}
    batch_size: [1, 4]
    full: {batch_size: [1, 4, 16]}
    smoke: {method: backward, batch_size: 1}
  - workload: visualiser
    method: [autograd_compiled]
    args: {frozen: true}
    batch_size: 1
    full: {batch_size: [1, 4, 16]}
    smoke: null
  - workload: visualiser
    device: cuda
    method: [autograd_graph, autograd_compiled_graph]
    args: {frozen: true}
    batch_size: 1
    full: {batch_size: [1, 4, 16]}
    smoke: null
