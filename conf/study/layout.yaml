name: layout
question: Can the way tensors lie in memory make the GPU slower than the CPU?
compare_by: []  # everything takes turns, so that the two PointNets have a paired ratio
phases: true
explain: pointnet_elementwise
grids:
  - workload: [pointnet, cnn]
    method: backward
    layout: [contiguous, as_built, permuted, strided, channels_last]
    batch_size: 16
    full: {batch_size: 64}
    smoke: {workload: pointnet, layout: [contiguous, permuted], batch_size: 2}
  - workload: pointnet_elementwise
    method: backward
    layout: [contiguous, permuted]
    batch_size: 16
    full: {batch_size: 64}
    smoke: {layout: contiguous, batch_size: 2}
