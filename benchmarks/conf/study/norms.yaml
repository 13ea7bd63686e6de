name: norms
question: What do the norms of per-sample gradients cost?
grids:
  - {workload: [small_mlp, wide_mlp, cnn, transformer], quantity: per_sample_norm, method: auto}
  - {workload: cnn, quantity: gradient, method: backward, layout: channels_last}
