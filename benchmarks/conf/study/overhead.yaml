name: overhead
question: What does a clipped sum cost where the weights' gradients are little of the work?
compare_by: [workload]
grids:
  - workload: [lora_with_a_loss_fn, bag_and_gru, bag_and_lstm]
    quantity: clipped_sum
    method: [auto, opacus_ghost, opacus_hooks]
