name: batching
question: Why is an epoch of mini-batches slower than one full batch?
compare_by: [workload]  # the batch sizes take turns too
grids:
  - workload: regression
    quantity: epoch
    method: [dataloader, resident]
    batch_size: [256, 1024, 4096, 20000]
    args: {rows: 20000}
    full: {batch_size: [256, 2048, 16384, 200000], args: {rows: 200000}}
    smoke: {batch_size: [32, 128], args: {rows: 128}}
