name: scaling
question: Does ten times the batch cost ten times as much?
compare_by: [workload]
grids:
  - {workload: small_mlp, quantity: per_sample, method: auto, batch_size: [1000, 10000]}
  - {workload: wide_mlp, quantity: per_sample, method: auto, batch_size: [128, 1280]}
  - {workload: cnn, quantity: per_sample, method: auto, batch_size: [64, 640]}
  - {workload: transformer, quantity: per_sample, method: auto, batch_size: [32, 320]}
