name: pretrained
question: What does a clipped sum cost on pretrained models?
compare_by: [workload]
grids:
  - workload: [distilgpt2, minilm]
    quantity: clipped_sum
    method: [auto, opacus_ghost, opacus_hooks]
