name: phases
question: Which phases of a training step grow with the batch?
compare_by: [workload]  # the batch sizes take turns too, for the slopes
grids:
  - workload: resnet
    quantity: step
    method: dataloader
    batch_size: [32, 64, 96]
    full: {args: {full: true}}
    smoke: {batch_size: [4, 8]}
