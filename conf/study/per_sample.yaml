name: per_sample
question: Can each sample's gradient cost as little as the batch's?
compare_by: [workload]  # the batch sizes take turns too, for the plots
grids:
  - workload: small_mlp
    quantity: per_sample
    method: [loop, vmap, layerwise]
    batch_size: [10, 100, 1000]
    smoke: {batch_size: [4, 16]}
  - workload: small_mlp
    quantity: per_sample
    method: [layerwise_compiled]
    batch_size: 1000
    full: {method: [vmap_compiled, layerwise_compiled], batch_size: [10, 100, 1000]}
    smoke: null
  # Gradient accumulation is the path from the batch to the loop.
  - workload: small_mlp
    quantity: gradient
    method: [backward, microbatch, microbatch_16, microbatch_64]
    batch_size: 1000
    smoke: {method: [backward, microbatch], batch_size: 16}
  - workload: [wide_mlp, cnn, transformer]
    quantity: per_sample
    method: [loop, vmap, layerwise]
    batch_size: [8, 32]
    full: {batch_size: [8, 32, 128]}
    smoke: null
  # layerwise converts images by itself, so vmap and the batch gradient get that layout too.
  - &channels_last
    workload: cnn
    quantity: per_sample
    method: vmap
    layout: channels_last
    batch_size: 32
    full: {batch_size: 128}
    smoke: null
  - {<<: *channels_last, quantity: gradient, method: backward}
  - {<<: *channels_last, workload: transformer, method: vmap_math, layout: as_built}
  # What DP-SGD needs of them. Opacus is skipped unless it is installed.
  - workload: transformer
    quantity: clipped_sum
    method: [loop, vmap_math, layerwise, opacus_ghost, opacus_hooks]
    batch_size: 32
    full: {batch_size: 128}
    smoke: {workload: small_mlp, method: [loop, layerwise], batch_size: 16}
  - workload: small_mlp
    quantity: per_sample
    device: cuda
    method: [vmap_graph, layerwise_graph, layerwise_compiled_graph]
    batch_size: 1000
    smoke: null
